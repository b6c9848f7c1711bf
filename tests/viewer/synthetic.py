"""Writes home's trace by hand, for runs whose every time and size a test must know."""

import itertools
import json
from typing import Any

WALL = 1.8e9


class Program:
    """One program's lines. Times are in milliseconds."""

    def __init__(self, name: str = "nginx", pid: int = 100, at: float = 0, home: str = "cdn") -> None:
        self.names = {"pid": pid, "process": f"{name}-{pid}"}
        self.home, self.lines = home, list[tuple[float, str]]()
        self._epochs, self._calls = itertools.count(1), itertools.count(1)
        self.add("start", at, version=1, domain=home, home=home, program=f"/bin/{name}", wall=WALL + at / 1e3)

    def add(self, event: str, at: float, **fields: Any) -> None:
        self.lines.append((at, json.dumps({"event": event, "time": at / 1e3, **self.names, **fields}) + "\n"))

    def run(self, begin: float, end: float) -> None:
        self.add("run", end, seconds=(end - begin) / 1e3, tracked=0, stretches=1)

    def exit(self, at: float) -> None:
        self.add("exit", at, status=0)

    def leave(self, at: float, peer: str = "customer", cause: str = "bytes of key", **fields: Any) -> None:
        """The process moves to a peer."""
        move = {"from": self.home, "to": peer, "epoch": next(self._epochs), "bytes": 4096, "departing": 0}
        self.add("migrate", at, **move | fields, cause=cause, pages=1, function="sign (libcrypto.so.3+0x10)")

    def visit(self, at: float, length: float, peer: str = "customer", **fields: Any) -> None:
        """A process visit, of which the twin has three quarters."""
        self.leave(at, peer, **fields)
        move = {"from": peer, "to": self.home, "epoch": next(self._epochs), "bytes": 2048, "arriving": 0}
        self.add("migrate", at + length, **move, cause="write", pages=1, abroad=0.75 * length / 1e3)

    def call(self, at: float, length: float | None, peer: str = "customer", failed: str = "") -> None:
        """A call visit, of which the owner works for 1 ms. With no length it has no reply."""
        both = {
            "scope": "call",
            "call": next(self._calls),
            "cause": "sign with tls-key",
            "operation": "sign",
            "secret": "tls-key",
            "key": "5e1f0c9a",
            "function": "RSA_private_encrypt (libcrypto.so.3+0x20)",
            "first": False,
            "pages": 0,
            "labelled": 0,
        }
        self.add("migrate", at, **both, **{"from": self.home, "to": peer}, bytes=64)
        if length is None:
            return
        back = both | {"from": peer, "to": self.home}
        if failed:
            self.add("migrate", at + length, **back, bytes=0, failed=failed)
        else:
            self.add("migrate", at + length, **back, bytes=256, abroad=1e-3)
            self.add("release", at + length, function="RSA_private_encrypt", secrets=["tls-key"], bytes=256)

    def take(self) -> bytes:
        """The lines that have been added since the last time, in order of time."""
        lines, self.lines = sorted(self.lines, key=lambda line: line[0]), []
        return "".join(text for _, text in lines).encode()
