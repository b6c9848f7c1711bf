"""What a trace says of processes, moves, modes and labels, and its limits."""

import hashlib
import os
import time

import pytest
from guest import HOME, PEER, SPIN, Trial, build

from lab import policy
from lab.deployment import IDENTITY, SPRY

KEY = hashlib.sha256(b"a throwaway key").digest()
LARGEST_FILE = 1 << 30
RULES = """
secrets:
  data: { owner: customer, visits: process }
resources:
  - { path: /run/customer/data, owner: customer, secret: data }
"""


@pytest.fixture
def trial(tmp_path):
    return Trial(tmp_path)


def stack(outcome, move):
    (frames,) = [event["frames"] for event in outcome.events("stack") if event["id"] == move["stack"]]
    return [frame.split()[0] for frame in frames]


def test_each_process_and_program_has_a_name_of_its_own(trial):
    outcome = trial.spin("on-demand", "sh", "-c", "/bin/true; exit 3")
    shell, child, program = outcome.events("start")
    assert outcome.trace[0] == shell
    assert (shell["version"], shell["domain"], shell["home"]) == (1, HOME, HOME)
    assert abs(shell["wall"] - time.time()) < 600
    assert (child["parent"], child["program"]) == (shell["process"], shell["program"])
    assert (program["pid"], program["program"]) == (child["pid"], "/bin/true")
    assert len({event["process"] for event in outcome.trace}) == 3
    assert [(end["process"], end["status"]) for end in outcome.events("exit")] == [
        (program["process"], 0),
        (shell["process"], 3),
    ]


def test_a_move_has_its_cause_and_its_callers(trial):
    path = trial.secret("key", PEER, KEY)
    outcome = trial.spin("on-demand", build("traced"), "compute", path)
    opening, _, computing, _ = outcome.events("migrate")
    assert (opening["cause"], opening["instruction"]) == (f"openat {path}", "syscall")
    # From glibc 2.41 on, `open` makes its call through two functions that have no symbol.
    assert [name for name in stack(outcome, opening) if "+0x" not in name][1:3] == ["load", "main"]
    assert (computing["cause"].startswith("bytes of key in traced"), computing["instruction"]) == (
        True,
        "imul",
    )
    assert stack(outcome, computing)[:3] == ["square", "compute", "main"]
    assert stack(outcome, computing)[-1] == "_start"


def test_stretches_and_moves_account_for_all_the_time(trial):
    outcome = trial.spin("on-demand", build("traced"), "compute", trial.secret("key", PEER, KEY))
    moves, (start,), (end,) = (outcome.events(kind) for kind in ("migrate", "start", "exit"))
    assert [(move["first"], "planting" in move) for move in moves] == [(True, True)] + 3 * [(False, False)]
    spans = [(run["time"] - run["seconds"], run["time"]) for run in outcome.events("run")]
    for out, back in zip(moves[::2], moves[1::2], strict=True):
        assert 0 < back["abroad"] <= back["time"] - out["time"] + 1e-9
        spans.append(
            (out["time"] - out["departing"] - out.get("planting", 0), back["time"] + back["arriving"])
        )
    begins, ends = zip(*sorted(spans), strict=True)
    assert begins[1:] == pytest.approx(ends[:-1], abs=1e-8, rel=0)
    assert begins[0] <= start["time"] < ends[-1] <= end["time"]


@pytest.mark.parametrize("owner", [HOME, PEER])
def test_labels_are_counted_a_secret_at_a_time(trial, owner):
    files = [trial.secret("small", owner, KEY), trial.secret("large", owner, 200 * KEY)]
    outcome = trial.spin("on-demand", build("traced"), "hold", *files)
    held = {"small": {"bytes": 32, "pages": 1}, "large": {"bytes": 6400, "pages": 2}}
    assert outcome.events("labels")[-1]["secrets"] == held


def test_short_stretches_are_summed_up(trial):
    outcome = trial.spin("on-demand", build("traced"), "flicker", trial.secret("key", HOME, KEY))
    runs, (end,) = outcome.events("run"), outcome.events("exit")
    assert end["tracked_stretches"] >= 1000
    assert sum(run["stretches"] for run in runs) >= 2 * end["tracked_stretches"]
    assert len(runs) <= 1 + 2000 * sum(run["seconds"] for run in runs)
    assert 0 < sum(run["tracked"] for run in runs) < sum(run["seconds"] for run in runs)


def test_an_owners_trace_has_its_twins_and_neither_trace_depends_on_the_secret(lab, deploy):
    deployment = deploy(policy(lab, RULES), trace=True)
    owners, path = deployment.owners_trace(lab.customer), lab.customer.private / "data"
    varying = ["time", "wall", "pid", "process", "id", "stack", "departing", "planting", "arriving", "abroad"]

    def run(secret):
        lab.customer.file(path).write_bytes(secret)
        before = len(owners.events())
        lab.cdn.run(build("repeatable"), *deployment.spin(), build("traced"), "compute", path)
        return deployment.trace.events(), owners.events()[before:]

    def steady(traces):
        """Sizes vary with the pid and the clock, and when labels are counted with the speed."""
        kept = [event for trace in traces for event in trace if event["event"] not in ("run", "labels")]
        return [event | dict.fromkeys([*varying, "bytes"]) for event in kept]

    at_home, abroad = first = run(KEY)
    assert steady(first) == steady(run(bytes(len(KEY))))
    assert steady(first) != steady(run(KEY[:16]))

    def moves(trace):
        fields = ["process", "epoch", "from", "to", "cause", "bytes"]
        return [[event[name] for name in fields] for event in trace if event["event"] == "migrate"]

    assert moves(abroad) == moves(at_home) != []
    assert [event["domain"] for event in at_home + abroad if event["event"] == "start"] == [HOME, PEER]
    assert sum(event.get("tracked", 0) for event in abroad) > 0
    assert owners.path.stat().st_mode & 0o777 == 0o600

    options = ["--policy", deployment.policy, "--domain", HOME, "--key", IDENTITY, "--trace", owners.path]
    assert "use `spin --trace`" in lab.cdn.run(SPRY, "serve", *options, check=False).stderr


def test_a_full_trace_says_so_and_grows_no_more(trial):
    trace = trial.directory / "trace.jsonl"
    script = f"truncate -s {LARGEST_FILE - 1} {trace}; /bin/true; /bin/true"
    outcome = trial.native(SPIN, "--policy", trial.policy(), "--trace", trace, "--", "sh", "-c", script)
    with trace.open("rb") as file:
        file.seek(LARGEST_FILE - 1, os.SEEK_SET)
        *last, full = file.read().splitlines()
    assert (outcome.status, full) == (0, b'{"event":"full"}')
    assert not any(b"/bin/true" in line for line in last)
