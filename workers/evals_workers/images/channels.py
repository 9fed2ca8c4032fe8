"""The protocol between a process and the image server of a run, and its local channel.

A request is a reference. The reply is the image's content, or is empty if the run has no such
image, or is UNREADABLE_IMAGE_REPLY.
"""

import socket

from evals_core.errors import StopRun

LENGTH_PREFIX_BYTES = 4
UNREADABLE_IMAGE_REPLY = b"unreadable"
RUN_ENDED_MESSAGE = "the run no longer answers requests for its images"


def fetch_through_socket(socket_path: str, reference: str) -> bytes:
    """Return the reply of the server at `socket_path`. Raise StopRun if it has closed."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as stream:
            connection.connect(socket_path)
            connection.sendall(f"{reference}\n".encode())
            if length_prefix := stream.read(LENGTH_PREFIX_BYTES):
                return stream.read(int.from_bytes(length_prefix))
    except OSError as error:
        raise StopRun(f"{RUN_ENDED_MESSAGE} ({error.strerror})") from None
    raise StopRun(RUN_ENDED_MESSAGE)
