"""gRPC's default ends a connection at the third ping that comes within 5 minutes of the last."""

import socket
import struct

from harness import wait_for

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
SETTINGS, PING, GOAWAY = 4, 6, 7
ACK = 1


def frame(kind, flags=0, payload=b""):
    return len(payload).to_bytes(3, "big") + struct.pack("!BBI", kind, flags, 0) + payload


def read_frame(stream):
    header = stream.read(9)
    assert header, "the daemon has closed the connection"
    return header[3], header[4], stream.read(int.from_bytes(header[:3], "big"))


def test_an_hours_keepalive_pings_end_no_connection(job):
    job.start("musterd --world 1")
    wait_for((job.folder / "connect.json").exists)
    host, port = job.connect_info()["address"].split(":")
    with socket.create_connection((host, int(port)), 60) as peer, peer.makefile("rb") as stream:
        peer.sendall(PREFACE + frame(SETTINGS))
        for number in range(3600 // 10):  # An agent sends one every 10 s.
            ping = number.to_bytes(8, "big")
            peer.sendall(frame(PING, payload=ping))
            while (answer := read_frame(stream)) != (PING, ACK, ping):
                assert answer[0] != GOAWAY, answer[2]
                if answer[:2] == (SETTINGS, 0):
                    peer.sendall(frame(SETTINGS, ACK))
