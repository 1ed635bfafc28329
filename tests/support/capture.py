"""Records all that passes between the lab's hosts. It is a program, so that a busy test drops no packet."""

import select
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager

ETH_P_ALL, SO_RCVBUFFORCE, SOL_PACKET, PACKET_STATISTICS = 3, 33, 263, 6
TCP_PORTS = struct.Struct("!34xHH")


@contextmanager
def recording(path, but_ports):
    command = [sys.executable, "-I", __file__, path, *map(str, but_ports)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tap:
        tap.stdout.readline()
        yield
        assert tap.communicate()[0] == b"0 dropped\n"


def main(path, but_ports):
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL))
    tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 2**30)
    print(flush=True)
    with open(path, "wb") as file:
        while tap in select.select([tap, sys.stdin], [], [])[0]:
            packet, (interface, *_) = tap.recvfrom(2**18)
            if interface.startswith("veth") and but_ports.isdisjoint(TCP_PORTS.unpack_from(packet)):
                file.write(packet)
    print(struct.unpack("II", tap.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))[1], "dropped")


if __name__ == "__main__":
    main(sys.argv[1], set(map(int, sys.argv[2:])))
