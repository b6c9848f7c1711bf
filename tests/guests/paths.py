"""Uses awkward names in the tree that test_paths.py makes, and prints what comes of each."""

import errno
import os
import socket
import stat
import sys
from collections.abc import Callable
from pathlib import Path

TOP = sys.argv[1]
NAMES = """
    current/../conf current/../../conf current/lib/../../conf current/./../v1/../conf current/.. current/../
    deep/../version deep/../../conf through up/conf missing/../conf conf/../conf dangling/../conf loop/../conf
    conf/ conf/. current/ current/. current// dangling/ to-conf/ slashed broken releases/../conf
    ../outside/note current/../../../outside/note ../tree/current/../conf ../outside/into/../conf
    ../outside/across ../outside/down/../../tree/conf ../outside/missing/../../tree/conf
"""


def show(what: str, call: Callable[..., object], *arguments: object) -> None:
    try:
        result = call(*arguments)
    except OSError as error:
        result = errno.errorcode[error.errno or 0]
    print(what, str(arguments).replace(TOP, ""), str(result).replace(TOP, ""))


def read(name: str, directory: int | None = None) -> bytes:
    return os.read(os.open(name, os.O_RDONLY, dir_fd=directory), 99)


def look() -> None:
    os.chdir(f"{TOP}/tree")
    for name in [start + name for name in NAMES.split() for start in ("", f"{TOP}/tree/")]:
        show("read", read, name)
        show("list", lambda name: sorted(entry.name for entry in os.scandir(name)), name)
        show("lstat", lambda name: stat.S_IFMT(os.lstat(name).st_mode), name)
        show("readlink", os.readlink, name)
        show("access", os.access, name, os.R_OK)


def change() -> None:
    os.chdir(f"{TOP}/tree")
    for name in ["conf/", "conf/.", "to-conf/", "current/", "missing/../conf", "current/../conf"]:
        show("unlink", os.unlink, name)
    for name in ["empty/.", "to-empty/", "to-empty/.", "empty/"]:
        show("rmdir", os.rmdir, name)
    for name in ["new/", "other/.", "dangling/", "current/../made", "current/.."]:
        show("mkdir", os.mkdir, name)
    for name in ["file/", "current/../file"]:
        show("create", lambda name: os.close(os.open(name, os.O_CREAT | os.O_WRONLY)), name)
    for old, new in [
        ("conf/", "a"),
        ("conf", "a/"),
        ("current/", "a"),
        ("new/", "newer/"),
        ("conf", "deep/../b"),
    ]:
        show("rename", os.rename, old, new)
    show("symlink", os.symlink, "conf", "link/")
    show("link", os.link, "current/version", "current/../second")


def bind() -> None:
    show("bind", socket.socket(socket.AF_UNIX).bind, f"{TOP}/tree/current/../listened")


def stay() -> None:
    """A process stays in a directory when the link that led there is changed."""
    opened = os.open(f"{TOP}/tree/current", os.O_RDONLY)
    os.chdir(f"{TOP}/tree/current")
    Path(TOP, "tree/next").symlink_to("releases/v1")
    Path(TOP, "tree/next").rename(f"{TOP}/tree/current")
    for name in ["version", "../conf", "lib/../version"]:
        show("relative", read, name)
        show("at", lambda name: read(name, opened), name)
    for name in [".", "..", "v2/lib", "../../..", ".."]:
        os.chdir(name)
        show("getcwd", os.getcwd)


globals()[sys.argv[2]]()
