"""Processes, threads, signals and generated code behave natively while they carry a secret, and keep it."""

import functools
import tempfile
from pathlib import Path

import pytest
from guest import HOME, MODES, PEER, Trial, build, build_go, scenarios

from lab.deployment import CAPTURE, policy
from lab.leaks import Search

NAME, SECRET = "crown-jewels", b"Zq7vK2mXw9RtB4nLc8HyD3sFj6PgA5eU"
CHECKSUM = functools.reduce(lambda checksum, byte: (checksum * 31 + byte) % 2**32, SECRET)
SEARCH = Search({NAME: SECRET})
# Routes on which the secret may never reach a call.
NOTHING_TO_REFUSE = {"vfork_child", "write_in_progress", "read_in_progress"}
TEXT = b"".join(b"%d bottles\n" % (number * 7919 % 1000) for number in range(2000))

# A peer's secret is a hole at home, and home's own is labelled there.
each_setting = pytest.mark.parametrize(
    ("owner", "mode"),
    [
        (PEER, "on-demand"),
        pytest.param(PEER, "always", marks=pytest.mark.long),
        (HOME, "on-demand"),
        pytest.param(HOME, "always", marks=pytest.mark.long),
    ],
)
each_mode = pytest.mark.parametrize("mode", MODES)


def each_scenario(*guests):
    cases = [(guest, name) for guest in guests for name in scenarios(f"travel/{guest}")]
    return pytest.mark.parametrize(("guest", "scenario"), cases)


@pytest.fixture
def trial():
    """In a directory that www-data can read."""
    with tempfile.TemporaryDirectory(prefix="spin-trial-") as directory:
        Path(directory).chmod(0o755)
        yield Trial(Path(directory))


def command(trial, owner, guest, scenario):
    return build(f"travel/{guest}"), scenario, trial.secret(NAME, owner, SECRET), CHECKSUM


def agree(trial, mode, *words):
    native = trial.native(*words)
    assert native.status == 0 and native.stdout and not native.stderr, native
    outcome = trial.spin(mode, *words)
    assert outcome.behaviour == native.behaviour
    return outcome


@each_setting
@each_scenario("processes", "threads", "signals", "memory")
@pytest.mark.sampled
def test_behaves_natively(trial, guest, scenario, owner, mode):
    outcome = agree(trial, mode, *command(trial, owner, guest, scenario))
    assert (outcome.visits(PEER) > 0) == (owner == PEER)
    assert not outcome.events("refuse")


@pytest.mark.long
@each_setting
@each_scenario("threads")
def test_threads_again_and_again(trial, guest, scenario, owner, mode):
    words = command(trial, owner, guest, scenario)
    for _ in range(10):
        agree(trial, mode, *words)


@pytest.mark.parametrize("scenario", ["map_and_unmap", "remap", "discard", "move_the_break"])
def test_anonymous_memory_is_managed_abroad(trial, scenario):
    outcome = agree(trial, "on-demand", *command(trial, PEER, "memory", scenario))
    causes = {move["cause"] for move in outcome.events("migrate")}
    assert "getppid" in causes
    assert not causes & {"mmap", "munmap", "mremap", "madvise", "brk"}


def test_each_child_has_a_twin_of_its_own(trial):
    outcome = agree(trial, "on-demand", *command(trial, PEER, "processes", "children_visit_side_by_side"))
    planters = [move["pid"] for move in outcome.events("migrate") if move["first"]]
    # A child that comes before its parent's next visit forks that twin, and plants none.
    assert len(planters) == len(set(planters))
    assert len({move["pid"] for move in outcome.events("migrate")}) == 4


@each_setting
@each_scenario("laundry")
def test_nothing_launders_a_secret(trial, guest, scenario, owner, mode):
    words = command(trial, owner, guest, scenario)
    assert SEARCH.in_bytes(trial.native(*words).stdout)
    outcome = trial.spin(mode, *words)
    assert not SEARCH.in_bytes(outcome.stdout + outcome.stderr)
    assert outcome.reports(NAME) or (outcome.status == 0 and scenario in NOTHING_TO_REFUSE)


def core_files(trial):
    pattern = Path("/proc/sys/kernel/core_pattern").read_text()
    assert pattern[0] not in "/|@", "set kernel.core_pattern=core, so that core files can be searched"
    return list(trial.cwd.iterdir())


@each_setting
@each_scenario("crashes")
def test_a_crash_has_its_native_status_and_leaves_no_secret(trial, guest, scenario, owner, mode):
    words = command(trial, owner, guest, scenario)
    native = trial.native(*words)
    assert any(SECRET in core.read_bytes() for core in core_files(trial))
    assert trial.spin(mode, *words).behaviour == native.behaviour
    # With only holes in its memory, a process may still be dumped.
    assert len(core_files(trial)) == (owner == PEER)
    assert all(core.stat().st_size < 1 << 30 for core in core_files(trial))
    assert not SEARCH.in_files(core_files(trial))


@each_mode
def test_monotonic_time_between_hosts_whose_clocks_differ(lab, deploy, mode):
    path = lab.customer.private / "secret"
    lab.customer.file(path).write_bytes(SECRET)
    rules = f"""
secrets: {{ {NAME}: {{ owner: {PEER}, visits: process, branches: public }} }}
resources: [{{ path: {path}, owner: {PEER}, secret: {NAME} }}]
"""
    deployment = deploy(policy(lab, rules))
    words = build("travel/memory"), "time_never_goes_back", path, CHECKSUM
    assert lab.cdn.run(*deployment.spin(*MODES[mode]), *words).stdout == "in order\n"
    assert len(deployment.trace.moves()) > 100


@each_mode
def test_other_threads_registers_stay_at_home(lab, deploy, mode):
    secret, pinned = lab.cdn.private / "secret", lab.customer.private / "pinned"
    lab.cdn.file(secret).write_bytes(SECRET)
    lab.customer.file(pinned).write_bytes(TEXT)
    rules = f"""
secrets: {{ {NAME}: {{ owner: {HOME}, branches: public }} }}
resources:
  - {{ path: {secret}, owner: {HOME}, secret: {NAME} }}
  - {{ path: {pinned}, owner: {PEER}, access: migrate }}
"""
    spin = deploy(policy(lab, rules), capture=True).spin(*MODES[mode])
    process = lab.cdn.spawn(*spin, build("travel/luggage"), "threads", secret, CHECKSUM, pinned)
    process.wait_for_output("visited")
    assert SEARCH.in_memory([process.pid])
    assert lab.customer.twins()
    assert not SEARCH.in_memory(lab.customer.twins())
    assert not SEARCH.in_files([lab.customer.file(CAPTURE)])


@pytest.fixture
def pinned(trial):
    """A file that is the peer's, and no secret."""
    path = trial.file("pinned", TEXT)
    trial.rule(path=path, owner=PEER)
    return path


PIPELINE = "sort -n $0 | uniq -c | tail -3 | cat - $0 | wc; head -1 <$0; grep -c absent $0 | cat"


@each_mode
def test_a_bash_pipeline(trial, mode, pinned):
    script = f"{PIPELINE}; echo ${{PIPESTATUS[@]}}"
    assert agree(trial, mode, "bash", "-c", script, pinned).visits(PEER) > 0


@each_mode
def test_static_busybox(trial, mode, pinned):
    script = f"PATH=; set -o pipefail; {PIPELINE}; echo $?"
    assert agree(trial, mode, "busybox", "sh", "-c", script, pinned).visits(PEER) > 0


@each_mode
def test_go_with_many_goroutines(trial, mode, pinned):
    assert agree(trial, mode, build_go("travel/goroutines"), pinned).visits(PEER) > 0


@each_mode
def test_greps_generated_matcher(trial, mode, pinned):
    assert agree(trial, mode, "grep", "-P", r"^(\d)\1+ b.*s$", pinned).visits(PEER) > 0
