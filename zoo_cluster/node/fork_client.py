"""What a raylet runs in place of a fresh worker: it asks the fork server for one, and exits.

It runs as a script with `python -IS`, once per worker, so it loads only built-in modules.
`fork_request.py` is the server's side.
"""

import _socket
import marshal
import posix
import sys

PRELOADED_SUFFIX = "+"  # of the socket of the server that has the modules of `preload`
_DESCRIPTOR_BYTES = 4


def request_fork(
    server_path: str, job: str, argv: list[str], env: dict[bytes, bytes], extra_descriptors: list[int]
) -> _socket.socket:
    """Has the server fork a child that runs the module `job` with our output. Returns the link to that child."""
    descriptors = [1, 2, *extra_descriptors]
    rights = b"".join(descriptor.to_bytes(_DESCRIPTOR_BYTES, sys.byteorder) for descriptor in descriptors)
    link = _socket.socket(_socket.AF_UNIX)
    link.connect(server_path)
    link.sendmsg([b"!"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])  # descriptors need a byte to travel with
    link.sendall(marshal.dumps((job, argv, env)))
    return link


def _request_worker(server_path: str) -> None:
    # The child closes the link once the worker exists.
    request_fork(server_path, "node.ray.worker", sys.argv[2:], posix.environ, []).recv(1)


if __name__ == "__main__":
    try:
        _request_worker(sys.argv[1] + PRELOADED_SUFFIX)
    except (FileNotFoundError, ConnectionError):  # it does not listen yet, or has given up
        _request_worker(sys.argv[1])
