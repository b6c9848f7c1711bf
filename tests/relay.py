"""Stands between a process and a trial's Spry, to alter the deltas that come home."""

import os
import select
import socket
import struct
import subprocess
import threading
from contextlib import contextmanager

from guest import SPIN, TIMEOUT
from test_deltas import TYPES


def receive(connection):
    """A frame's message and descriptors, or None at the end."""
    prefix, fds, _, _ = socket.recv_fds(connection, 4, 1)
    if not prefix:
        return None
    return connection.recv(*struct.unpack("<I", prefix), socket.MSG_WAITALL) if any(prefix) else b"", fds


def pass_on(process, spry, alter):
    while ready := select.select([process, spry], [], [], TIMEOUT)[0]:
        if not (frame := receive(ready[0])):
            return
        message, fds = frame
        if ready[0] is spry and (response := TYPES["spin.local.Response"].FromString(message)).HasField(
            "move"
        ):
            response.move.delta = alter(response.move.delta)
            message = response.SerializeToString()
        receiver = process if ready[0] is spry else spry
        # In one piece: a Spry that began to ask for credentials between two would see two senders.
        whole = struct.pack("<I", len(message)) + message
        assert socket.send_fds(receiver, [whole], fds) == len(whole)
        for fd in fds:
            os.close(fd)


@contextmanager
def altering(trial, alter):
    """Gives a socket for one `spin --spry`. Each encoded delta that comes home goes through `alter`."""
    path, (ours, theirs) = trial.directory / "relay.sock", socket.socketpair()
    with theirs:
        spry = subprocess.Popen([SPIN.with_name("spry"), "trial", "--policy", trial.policy()], stdin=theirs)

    def serve():
        with listener.accept()[0] as process:
            pass_on(process, ours, alter)

    with ours, socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        listener.settimeout(TIMEOUT)
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield path
        finally:
            thread.join()
    spry.wait(TIMEOUT)
