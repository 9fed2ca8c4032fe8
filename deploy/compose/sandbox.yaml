# For scorers that run generated code, such as python_tests:
#
#   docker compose -f compose.yaml -f sandbox.yaml up --build --detach
#
# bubblewrap makes a user namespace, mounts inside it and sets a limit in /proc/sys, and Docker's
# default profiles forbid each. The worker still has no root and no capabilities.
services:
  worker:
    security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
