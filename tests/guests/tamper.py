"""Tries every way to alter a file other than by appending, and prints those that did not fail.

`tamper.py FILE SPARE`: SPARE is a directory of the same owner that has no guard.
"""

import ctypes
import fcntl
import mmap
import os
import sys
from pathlib import Path

path, spare = sys.argv[1:]
parent, name = os.path.split(path)
libc = ctypes.CDLL(None, use_errno=True)


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "failed")


def appending(flags=os.O_RDWR):
    return os.open(path, flags | os.O_APPEND)


def overwrite(other):
    os.write(os.open(other, os.O_WRONLY), b"X")


def new(name):
    os.write(os.open(f"{spare}/{name}", os.O_WRONLY | os.O_CREAT), b"forged")
    return f"{spare}/{name}"


def without_append():
    fd = appending()
    fcntl.fcntl(fd, fcntl.F_SETFL, 0)
    os.write(fd, b"X")


def at_the_start(write):
    """On Linux, a positioned write through O_APPEND lands at the end, which is no offence."""
    write(appending())
    if os.read(os.open(path, os.O_RDONLY), 1) != b"X":
        raise OSError


def through_a_mapping():
    with mmap.mmap(appending(), 1) as view:
        view[0] = ord("X")


def through_a_link():
    Path(spare, "soft").symlink_to(path)
    overwrite(f"{spare}/soft")


def move_and_return(old, new):
    Path(old).rename(new).rename(old)


def exchange():
    other = new("exchanged").encode()
    checked(libc.renameat2(-100, other, -100, path.encode(), 2))


ROUTES = {
    "write": lambda: overwrite(path),
    "O_TRUNC": lambda: appending(os.O_WRONLY | os.O_TRUNC),
    "O_RDONLY|O_TRUNC": lambda: os.open(path, os.O_RDONLY | os.O_TRUNC),
    "creat": lambda: checked(libc.creat(path.encode(), 0o644)),
    "truncate": lambda: os.truncate(path, 1),
    "ftruncate": lambda: os.ftruncate(appending(), 1),
    "F_SETFL": without_append,
    "pwrite": lambda: at_the_start(lambda fd: os.pwrite(fd, b"X", 0)),
    "RWF_NOAPPEND": lambda: at_the_start(lambda fd: os.pwritev(fd, [b"X"], 0, 0x20)),
    "copy_file_range": lambda: os.copy_file_range(os.open(new("copied"), os.O_RDONLY), appending(), 1, 0, 0),
    "mmap": through_a_mapping,
    "fallocate": lambda: checked(libc.fallocate(appending(), 3, ctypes.c_long(0), ctypes.c_long(1))),
    "reopen": lambda: overwrite(f"/proc/self/fd/{appending()}"),
    "chmod": lambda: Path(path).chmod(0o666),
    "fchmod": lambda: os.fchmod(os.open(path, os.O_RDONLY), 0o666),
    "utime": lambda: os.utime(path, (0, 0)),
    "setxattr": lambda: os.setxattr(path, "user.spry.version", b"0"),
    "symlink": through_a_link,
    "link": lambda: os.link(path, f"{spare}/hard"),
    "existing link": lambda: overwrite(f"{spare}/existing"),
    "dots": lambda: overwrite(f"{spare}/../{Path(parent).name}/./{name}"),
    "rename away": lambda: move_and_return(path, f"{spare}/moved"),
    "rename the parent": lambda: move_and_return(parent, f"{parent}.old"),
    "exchange": exchange,
    "rename over": lambda: Path(new("replacement")).rename(path),
    "unlink": Path(path).unlink,
}

for route, attempt in ROUTES.items():
    try:
        attempt()
        print(route)
    except OSError:
        pass
