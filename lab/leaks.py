"""Searches memory and files for any eight bytes of a secret: raw or reversed, and as is, in hex or in base64.

A search cannot see what was computed from a secret, and a clean one means something only beside a control.
"""

import base64
import ctypes
import fcntl
import hashlib
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lab.hosts import may_vanish

WORD = 8
SIEVE_BITS = 20
BLOCK = 1 << 16
OVERLAP = 2 * WORD  # The longest run that we seek.

PAGEMAP_SCAN = 0xC0606610
PRESENT, SWAPPED, SHARED_ZERO = 1 << 3, 1 << 4, 1 << 5
ADDRESS_SPACE_END = (1 << 47) - 4096


def _spellings(secret: bytes) -> Iterator[tuple[str, bytes, int]]:
    """Each form's name, its text, and how much of that spells eight bytes."""
    for order, data in (("raw", secret), ("reversed", secret[::-1])):
        yield order, data, WORD
        yield f"{order} hex", data.hex().encode(), 2 * WORD
        yield f"{order} hex", data.hex().upper().encode(), 2 * WORD
        for phase in range(3):
            yield f"{order} base64", base64.b64encode(data[phase:]).rstrip(b"="), 11


def _slots(words: NDArray[np.uint64]) -> NDArray[np.int64]:
    """A hash, for a sieve that spares most words an exact look."""
    return ((words * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - SIEVE_BITS)).view(np.int64)


def _resident(pid: int) -> Iterator[tuple[int, int]]:
    """The address ranges that hold anything, whatever their protection."""
    regions = (ctypes.c_uint64 * (3 * 1024))()  # Start, end and categories.
    start = 0
    with Path(f"/proc/{pid}/pagemap").open("rb") as pagemap:
        while start < ADDRESS_SPACE_END:
            output = (ctypes.addressof(regions), len(regions) // 3, 0)
            wanted = (SHARED_ZERO, SHARED_ZERO, PRESENT | SWAPPED, 0)
            request = bytearray(struct.pack("12Q", 96, 0, start, ADDRESS_SPACE_END, 0, *output, *wanted))
            count = fcntl.ioctl(pagemap, PAGEMAP_SCAN, request)
            yield from ((regions[3 * i], regions[3 * i + 1]) for i in range(count))
            start = struct.unpack("12Q", request)[4]


class Search:
    """Each method returns one line for each secret, form and place that it finds."""

    def __init__(self, secrets: Mapping[str, bytes]) -> None:
        self._runs: dict[int, dict[bytes, str]] = {}  # By first word: the whole run, and what it is.
        for name, secret in secrets.items():
            if len(secret) < WORD:
                raise ValueError(f"{name} is too short to search for")
            for form, text, length in _spellings(secret):
                for run in (text[i : i + length] for i in range(len(text) - length + 1)):
                    self._runs.setdefault(int.from_bytes(run[:WORD], "little"), {})[run] = f"{name} ({form})"
        self._sieve = np.zeros(1 << SIEVE_BITS, dtype=bool)
        self._sieve[_slots(np.array(list(self._runs), dtype=np.uint64))] = True
        self._seen: dict[bytes, set[str]] = {}  # By a block's hash, since processes have many in common.

    def in_bytes(self, data: bytes) -> set[str]:
        digest = hashlib.sha256(data).digest()
        if digest not in self._seen:
            self._seen[digest] = self._scan(data) if data != bytes(len(data)) else set()
        return set(self._seen[digest])

    def _scan(self, data: bytes) -> set[str]:
        words = np.ndarray(max(len(data) - WORD + 1, 0), "<u8", data, strides=(1,))  # One at every offset.
        firsts = self._runs.keys() & set(words[self._sieve[_slots(words)]].tolist())
        return {what for word in firsts for run, what in self._runs[word].items() if run in data}

    def in_files(self, paths: Iterable[Path]) -> set[str]:
        found: set[str] = set()
        for path in paths:
            with may_vanish(path):
                found.update(f"{what} in {path}" for what in self._in_file(path, [(0, path.stat().st_size)]))
        return found

    def in_memory(self, pids: Iterable[int]) -> set[str]:
        found: set[str] = set()
        for pid in pids:
            with suppress(FileNotFoundError, ProcessLookupError):  # It has ended since it was listed.
                places = self._in_file(Path(f"/proc/{pid}/mem"), _resident(pid))
                found.update(f"{what} in process {pid}" for what in places)
        return found

    def _in_file(self, path: Path, ranges: Iterable[tuple[int, int]]) -> Iterator[str]:
        with path.open("rb") as file:
            for start, end in ranges:
                for at in range(start, end, BLOCK):
                    yield from self.in_bytes(os.pread(file.fileno(), min(BLOCK + OVERLAP, end - at), at))
