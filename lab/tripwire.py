"""A relay between two Sprys that brings about a fault at a chosen step of their conversation.

It sees only encrypted records. A *step* is the first record that is not a heartbeat after the other side has
spoken, or the third in a row from one side, which falls inside a shipment.
"""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from lab.hosts import PATIENCE, Host

PORT = 7402
LONGEST_HEARTBEAT = 3 + 16  # With its tag.


class Tripwire:
    """Listens on the loopback of `near`, for the Spry of `far`."""

    def __init__(self, near: Host, far: Host) -> None:
        self.address = f"127.0.0.1:{PORT}"
        self.steps = 0
        self.tripped = threading.Event()
        self._near, self._far = near, far
        self._trap: tuple[int, Callable[[], object]] | None = None
        self._speaker, self._streak = "", 0
        self._flowing, self._lock = threading.Event(), threading.Lock()
        self._flowing.set()
        self._sockets: list[socket.socket] = []
        with near.joined("net"):
            self._listener = socket.create_server(("127.0.0.1", PORT))
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
        self.resume()

    def arm(self, step: int, fault: Callable[[], object]) -> None:
        """Counts steps from here. The fault comes just before that step is passed on."""
        with self._lock:
            self.steps, self._speaker, self._trap = 0, "", (step, fault)
            self.tripped.clear()

    def cut(self) -> None:
        """Closes the link, losing whatever is on its way."""
        sockets, self._sockets = self._sockets, []
        for end in sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def stall(self) -> None:
        """Holds everything back, a close too. It is all delivered on `resume`."""
        self._flowing.clear()

    def resume(self) -> None:
        self._flowing.set()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    with self._near.joined("net"):
                        far = socket.create_connection((self._far.address, 7401), PATIENCE)
                except OSError:
                    near.close()
                    continue
                far.settimeout(None)
                self._sockets += [near, far]
                for name, source, sink in (("near", near, far), ("far", far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._relay, args=(name, source, sink), daemon=True).start()

    def _relay(self, name: str, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError), source.makefile("rb") as records:
            while header := records.read(2):
                record = records.read(int.from_bytes(header))
                if len(record) > LONGEST_HEARTBEAT:
                    self._count(name)
                self._flowing.wait()
                sink.sendall(header + record)
        self._flowing.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _count(self, name: str) -> None:
        with self._lock:
            self._speaker, self._streak = name, self._streak + 1 if name == self._speaker else 1
            self.steps += self._streak in (1, 3)
            if self._trap and self._trap[0] == self.steps:
                self._trap[1]()
                self._trap = None
                self.tripped.set()
