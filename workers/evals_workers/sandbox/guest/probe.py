"""A script that exits with code 0 only if the sandbox enforces a limit of one process."""

import os
import sys

if __name__ == "__main__":
    try:
        os.fork()
    except BlockingIOError:
        sys.exit(0)
    sys.exit(1)
