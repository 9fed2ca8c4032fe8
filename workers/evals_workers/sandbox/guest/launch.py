"""The entry point of a sandbox: drops root, sets the resource limits, and runs the script."""

import ctypes
import os
import resource
import signal
import sys

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE = 1, 4
_MAX_OPEN_FILES = 256


def main() -> None:
    user_id, cpu_seconds, memory_bytes, max_processes, file_bytes = map(int, sys.argv[1:6])
    script_path, *package_paths = sys.argv[6:]
    if user_id:
        os.setgroups([])
        os.setresgid(user_id, user_id, user_id)
        os.setresuid(user_id, user_id, user_id)
    prctl = ctypes.CDLL(None).prctl
    # A change of user clears the parent-death signal that bubblewrap set.
    if prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0) or prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        sys.exit("prctl failed to set PR_SET_PDEATHSIG or PR_SET_DUMPABLE")
    for resource_id, requested_limit in (
        (resource.RLIMIT_CPU, cpu_seconds),
        (resource.RLIMIT_AS, memory_bytes),
        (resource.RLIMIT_NPROC, max_processes),
        (resource.RLIMIT_FSIZE, file_bytes),
        (resource.RLIMIT_NOFILE, _MAX_OPEN_FILES),
        (resource.RLIMIT_CORE, 0),
    ):
        hard_limit = resource.getrlimit(resource_id)[1]
        limit = hard_limit if 0 <= hard_limit < requested_limit else requested_limit
        resource.setrlimit(resource_id, (limit, limit))
    # From inside its namespace, process 1 receives only the signals for which it has a handler.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.path += ["/sandbox", *package_paths]
    sys.argv = [script_path]
    with open(script_path, "rb") as file:  # noqa: PTH123
        code = compile(file.read(), script_path, "exec")
    module = sys.modules["__main__"] = type(sys)("__main__")
    os.write(2, b"sandbox started\n")
    exec(code, vars(module))


if __name__ == "__main__":
    main()
