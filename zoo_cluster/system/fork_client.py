"""What a raylet runs in place of a fresh worker: it asks the fork server for one, and exits.

Run as a script with `python -IS`, once per worker, so it loads only built-in modules.
"""

import _socket
import marshal
import posix
import sys


def ask(path: str, request: object, descriptors: list[int]) -> _socket.socket:
    link = _socket.socket(_socket.AF_UNIX)
    link.connect(path)
    body = marshal.dumps(request)  # type: ignore[arg-type]
    rights = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in descriptors)
    link.sendmsg([len(body).to_bytes(8, "big")], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
    link.sendall(body)
    return link


if __name__ == "__main__":
    ask(sys.argv[1], {"job": "adapters.ray_worker", "argv": sys.argv[2:], "env": posix.environ}, [1, 2]).recv(1)
