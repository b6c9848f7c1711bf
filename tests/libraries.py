"""Programs that use a secret through each library. guests/keys/user.py describes their arguments."""

import functools
import os
import subprocess
from pathlib import Path

from guest import SOURCES, _built, build

DEBIAN_13 = Path(__file__).parent.parent / "build/debian-13"


@functools.cache
def go(compiler="go", *options):
    """Stripped and, unless the options say otherwise, static."""
    program = Path(_built.name) / f"user-{len(list(Path(_built.name).iterdir()))}"
    command = [compiler, "build", "-ldflags=-s -w", *options, "-o", program, SOURCES / "keys/user.go"]
    environment = {**os.environ, "CGO_ENABLED": "0", "GOPROXY": "off", "GOTOOLCHAIN": "local"}
    environment.pop("GOROOT", None)
    subprocess.run(command, check=True, env=environment, timeout=600)
    return [program]


def gnutls():
    return [build("keys/user", libraries=("-lgnutls",))]


def debian_13(program):
    """Runs a program with Debian 13's loader and libraries."""
    libraries = DEBIAN_13 / "usr/lib/x86_64-linux-gnu"
    return [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, program]


USERS = {
    "Python": lambda: ["/usr/bin/python3", "-I", SOURCES / "keys/user.py"],
    "Node": lambda: ["node", SOURCES / "keys/user.js"],
    "GnuTLS": gnutls,
    "Go": go,
    "Debian's Go": lambda: go(min(Path("/usr/lib").glob("go-1.*/bin/go"))),
    "Go, position-independent": lambda: go("go", "-buildmode=pie"),
    "Debian 13's Python": lambda: [
        *debian_13(DEBIAN_13 / "usr/bin/python3.13"),
        "-I",
        SOURCES / "keys/user.py",
    ],
    "Debian 13's GnuTLS": lambda: debian_13(*gnutls()),
    "Debian 13's Go": lambda: go(DEBIAN_13 / "usr/lib/go-1.24/bin/go"),
}
