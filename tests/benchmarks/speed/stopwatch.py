"""Run a command, and write its wall seconds, CPU seconds and peak kilobytes to a file.

    python -S stopwatch.py USAGE_PATH COMMAND...

A child's peak memory starts at its parent's size, so this small process is the direct parent.
"""

import os
import sys
import time

start_time = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
elapsed_seconds = time.perf_counter() - start_time
with open(sys.argv[1], "w") as usage_file:  # noqa: PTH123
    print(elapsed_seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=usage_file)
sys.exit(os.waitstatus_to_exitcode(status))
