"""Plays one party with its real domain key, and says whatever a test likes to the other."""

import itertools
import queue
import struct
import subprocess
import threading
from contextlib import suppress

from test_deltas import TYPES

from lab.deployment import IDENTITY, SPRY
from lab.hosts import PATIENCE

PIPE = SPRY.parent / "examples/pipe"
Envelope = TYPES["spin.peer.Envelope"]


class Link:
    """`deliver` gets each message, and then None. With `name` this end dials, and otherwise it listens."""

    def __init__(self, host, own, peer_key, address, name, deliver):
        command = [PIPE, own.file(IDENTITY), peer_key, address, *([name] if name else [])]
        with host.joined("net"):
            self.child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.lock = threading.Lock()
        self.reader = threading.Thread(target=self.read, args=[deliver], daemon=True)
        self.reader.start()

    def read(self, deliver):
        while len(head := self.child.stdout.read(4)) == 4:
            (length,) = struct.unpack("<I", head)
            if len(body := self.child.stdout.read(length)) < length:
                break  # The pipe was killed in the middle of a message.
            deliver(Envelope.FromString(body))
        deliver(None)

    def send(self, message):
        """An envelope, or any bytes."""
        data = message if isinstance(message, bytes) else message.SerializeToString()
        with self.lock, suppress(BrokenPipeError, ValueError):
            self.child.stdin.write(struct.pack("<I", len(data)) + data)
            self.child.stdin.flush()

    def close(self):
        self.child.kill()
        self.child.wait(PATIENCE)
        self.reader.join(PATIENCE)
        with self.lock, suppress(BrokenPipeError):
            self.child.stdin.close()
        self.child.stdout.close()


class HostileHome:
    """Takes the place of the CDN's Spry. `received` has every byte that the customer has sent."""

    def __init__(self, deployment):
        lab, self.inbox, self.received = deployment.lab, queue.Queue(), bytearray()
        self.numbers = itertools.count(1)
        peer, address = deployment.public_keys["customer"], f"{lab.customer.address}:7401"
        self.link = Link(lab.cdn, lab.cdn, peer, address, "cdn", self.inbox.put)
        self.link.send(self.inbox.get(timeout=PATIENCE))  # Its own hello agrees with it.

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.link.close()

    def tell(self, **fields):
        self.link.send(Envelope(**fields))

    def ask(self, **fields):
        """The reply, or None if the customer hangs up."""
        self.tell(conversation=(number := next(self.numbers)), **fields)
        return self.answer(number)

    def answer(self, number):
        while envelope := self.inbox.get(timeout=PATIENCE):
            self.received += envelope.SerializeToString()
            if envelope.conversation == number:
                return envelope.reply
        self.inbox.put(None)
        return None

    def open(self, path, flags=0):
        """The handle, and the reply."""
        self.tell(expect=(handle := next(self.numbers)))
        return handle, self.ask(call={"handle": handle, "open": {"path": bytes(path), "flags": flags}})


class HostileOwner:
    """Stands between the CDN and the customer's Spry, which is at `address`. It passes on what `alter` makes
    of each request and its reply: any number of envelopes, or of bytes."""

    def __init__(self, deployment, address):
        self.deployment, self.address, self.requests = deployment, address, {}
        self.alter = lambda request, reply: [reply]
        self.home = self.owner = None
        self.connect()

    def connect(self):
        """Also after the CDN has hung up."""
        self.close()
        lab, keys, ready = self.deployment.lab, self.deployment.public_keys, threading.Event()

        def from_home(envelope):
            if envelope:
                if not ready.is_set():
                    self.owner = Link(lab.cdn, lab.cdn, keys["customer"], self.address, "cdn", from_owner)
                    ready.set()
                self.requests[envelope.conversation] = envelope
                self.owner.send(envelope)

        def from_owner(envelope):
            if envelope:
                is_reply = envelope.HasField("reply")
                for message in (
                    self.alter(self.requests[envelope.conversation], envelope) if is_reply else [envelope]
                ):
                    self.home.send(message)

        self.home = Link(
            lab.customer, lab.customer, keys["cdn"], f"{lab.customer.address}:7400", "", from_home
        )

    def close(self):
        for link in filter(None, (self.home, self.owner)):
            link.close()
        self.home = self.owner = None
