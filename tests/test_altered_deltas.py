"""Home refuses a twin's real delta once anything in it has been altered to what no twin could send."""

import signal

import pytest
from guest import HOME, PEER, SPIN, Trial, build
from relay import altering
from test_deltas import TYPES

ANONYMOUS, FILE, SHARED = range(3)
READ, WRITE, EXECUTE = 1, 2, 4
# Where the labels of the program's memory begin, and the places of its registers.
RUNTIME, REGISTERS = (1 << 45) + 0x25000, 1 << 44


def mapping(delta, kind, protection=READ):
    return next(m for m in delta.layout.mappings if m.kind == kind and m.protection & protection)


def code(delta):
    return mapping(delta, FILE, EXECUTE)


def change(message, **fields):
    for name, value in fields.items():
        setattr(message, name, value)


def write(delta, address):
    delta.pages.add(address=address, lines=1, words=b"\xff", data=b"\xcc" * 64)


def label(delta, place, **fields):
    del delta.labelling.runs[:]
    delta.labelling.runs.add(place=place, length=8, **fields)


def deferred(delta):
    return delta.report.deferred


ALTERATIONS = {
    "credentials": (lambda d: d.MergeFromString(b"\xf8\x06\x00"), "fields that no delta has"),
    "thread_id": (lambda d: change(d.thread, tid=1), "identity"),
    "code": (lambda d: write(d, code(d).start), "file-backed code"),
    "code_made_writable": (lambda d: change(code(d), protection=7), "mapping of a file"),
    "code_replaced": (lambda d: change(code(d), kind=ANONYMOUS, birth=d.layout.births), "mapping of a file"),
    "code_labelled": (lambda d: label(d, code(d).start), "file-backed code"),
    "runtime_memory": (lambda d: write(d, RUNTIME), "outside the program's"),
    "runtime_mapped_over": (
        lambda d: d.layout.mappings.add(start=RUNTIME, end=RUNTIME + 4096),
        "outside the program's",
    ),
    "runtime_labelled": (lambda d: label(d, RUNTIME), "memory that does not exist"),
    "runtime_resumed": (lambda d: change(d.thread, rip=RUNTIME), "resume outside"),
    "shared_memory": (lambda d: write(d, mapping(d, SHARED).start), "outside private memory"),
    "protection": (lambda d: change(mapping(d, ANONYMOUS), protection=0x100), "mapping is malformed"),
    "break": (lambda d: change(d.layout, brk=RUNTIME), "break"),
    "short_page": (lambda d: change(d.pages[0], data=b"x"), "page is malformed"),
    "zeroed_lines": (lambda d: change(d.pages[0], zeroed=~d.pages[0].zeroed % 2**64), "page is malformed"),
    "stale": (lambda d: change(d, epoch=d.base, base=d.base - 1), "does not follow"),
    "clock": (lambda d: change(d, monotonic=1 << 63), "clock"),
    "short_registers": (lambda d: change(d.thread.registers, data=b"x"), "registers are malformed"),
    "extra_registers": (
        lambda d: change(d.thread.registers, lines=1 << 63, words=b"\1", data=bytes(8)),
        "registers are malformed",
    ),
    "segment_base": (lambda d: change(d.thread, fs_base=1 << 60), "segment base"),
    "open_call": (lambda d: d.thread.calls.add(arguments=[1]), "open call"),
    "label_class": (lambda d: label(d, REGISTERS, **{"class": 9}), "no class"),
    "label_holder": (lambda d: change(d.labelling.classes[0], holder="nobody"), "holder"),
    "label_from_home": (lambda d: change(d.labelling.classes[0], holder=HOME), "stayed at home"),
    "stack_pointer": (lambda d: label(d, REGISTERS + 32), "stack pointer"),
    "new_descriptor": (lambda d: change(d.descriptors[1], owner=PEER), "adds descriptor 1"),
    "descriptor_owner": (lambda d: change(d.descriptors[3], owner=HOME), "descriptor 3"),
    "key": (lambda d: d.keys.append(b"\x0a\x04ours"), "key that customer may not read"),
    "signal": (lambda d: change(d.report.fault, signal=signal.SIGKILL), "signal"),
    "wanted": (lambda d: change(d.report.wanted, holder=HOME, reader=PEER), "no one holds"),
    "directory": (lambda d: change(deferred(d), directory=b"etc"), "working directory"),
    "deferred_bytes": (lambda d: deferred(d).shared.add(start=RUNTIME, data=b"x"), "shared memory"),
    "stall": (lambda d: change(deferred(d).stall, errno=-1), "unfinished system call"),
}


def visit(directory, alteration):
    trial = Trial(directory)
    trial.secret("ours", HOME, bytes(32))
    secret = trial.secret("theirs", PEER, bytes(32))

    def alter(encoded):
        delta = TYPES["spin.delta.Delta"].FromString(encoded)
        if delta.labelling.runs and delta.HasField("layout"):
            alteration(delta)
        return delta.SerializeToString()

    with altering(trial, alter) as socket:
        return trial.native(SPIN, "--spry", socket, "--", build("mapped", "static"), "visit", secret)


def test_an_unaltered_delta_is_applied(tmp_path):
    assert visit(tmp_path, lambda _: None).behaviour == (0, b"home again\n", [])


@pytest.mark.parametrize("name", ALTERATIONS)
def test_an_altered_delta_is_refused(tmp_path, name):
    alteration, reason = ALTERATIONS[name]
    outcome = visit(tmp_path, alteration)
    assert outcome.behaviour == (125, b"", [])
    assert outcome.reports(f"refused the process's state from {PEER}", reason), outcome.stderr


def test_a_twins_message_cannot_pass_for_another_line(tmp_path):
    outcome = visit(tmp_path, lambda delta: change(delta.report, stop="one\ntwo\x1b[2J"))
    assert outcome.behaviour == (125, b"", []) and outcome.reports("one?two?[2J")
