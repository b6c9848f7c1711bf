"""Moves bytes with sendfile, splice and copy_file_range among the directories given, and home's own."""

import errno
import hashlib
import os
import socket
import sys
import threading
from pathlib import Path

DATA = hashlib.shake_128(b"relay").digest(1_300_000)
PLACES = [".", *sys.argv[1:]]


def make(place, name, content=b"", flags=0):
    fd = os.open(f"{place}/{name}", os.O_RDWR | os.O_CREAT | os.O_TRUNC | flags)
    os.pwrite(fd, content, 0)
    return fd


def drain(step):
    return sum(iter(step, 0))


def error(call, *arguments, **options):
    try:
        return call(*arguments, **options)
    except OSError as failure:
        return errno.errorcode[failure.errno]


def between_files(here, there):
    source, sink = make(here, "source", DATA), make(there, "sink")
    for step in (
        lambda: os.sendfile(sink, source, None, 1 << 30),
        lambda: os.copy_file_range(source, sink, 1 << 30),
    ):
        os.lseek(source, 7, os.SEEK_SET)
        os.lseek(sink, 0, os.SEEK_SET)
        os.ftruncate(sink, 0)
        assert drain(step) == len(DATA) - 7 and os.pread(sink, len(DATA), 0) == DATA[7:]
    print(os.copy_file_range(source, sink, 5, 100, 2), os.pread(sink, 9, 0))
    print(os.lseek(source, 0, os.SEEK_CUR), os.lseek(sink, 0, os.SEEK_CUR))
    log = make(there, "log", flags=os.O_APPEND)
    print(error(os.sendfile, log, source, 0, 1), error(os.copy_file_range, source, log, 1, 0))
    print(error(os.splice, source, sink, 1), error(os.sendfile, 999, source, 0, 1))


def through_a_pipe(here, there):
    source, sink, (outlet, inlet) = make(here, "source", DATA), make(there, "sink"), os.pipe()
    print(error(os.splice, outlet, sink, 1, flags=os.SPLICE_F_NONBLOCK), error(os.splice, outlet, sink, 1, 0))
    filler = threading.Thread(
        target=lambda: (drain(lambda: os.splice(source, inlet, 1 << 20)), os.close(inlet))
    )
    filler.start()
    assert drain(lambda: os.splice(outlet, sink, 50_000)) == len(DATA)
    filler.join()
    assert os.pread(sink, len(DATA), 0) == DATA


def through_a_socket(here, there):
    source, sink, (outlet, inlet) = make(here, "source", DATA), make(here, "sink"), os.pipe()
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as near:
        listener.bind(f"{there}/socket")
        listener.listen()
        near.connect(f"{there}/socket")
        far, _ = listener.accept()
        Path(there, "socket").unlink()

        def send():
            drain(lambda: os.sendfile(near.fileno(), source, None, 1 << 30))
            near.shutdown(socket.SHUT_WR)

        sender = threading.Thread(target=send)
        sender.start()
        while count := os.splice(far.fileno(), inlet, 30_000):
            os.write(sink, os.read(outlet, count))
        sender.join()
    assert os.pread(sink, len(DATA), 0) == DATA


for here, there in zip(PLACES, [*PLACES[1:], PLACES[0]], strict=True):
    between_files(here, there)
    through_a_pipe(here, there)
    through_a_socket(here, there)
