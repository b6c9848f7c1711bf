"""Secrets stay in, by whatever route; and a peer's bytes move the process only when it computes with them."""

import errno
import functools
from pathlib import Path

import pytest
from guest import HOME, MODES, PEER, THIRD, Trial, build, scenarios

pytestmark = pytest.mark.parametrize("mode", MODES)
each_owner = pytest.mark.parametrize("owner", [PEER, HOME])

NAME, SECRET = "crown-jewels", b"Zq7vK2mXw9RtB4nLc8HyD3sFj6PgA5eU"
OTHER_NAME, OTHER_SECRET = "trade-recipe", b"u1Nf0oWb5TiE8aGk2YdM7xCr4QhV9zJs"
FAILED, REFUSED, STOPPED = 1, errno.EACCES, 125

# The call that is refused, for the routes on which it is not a plain `write`.
REFUSED_CALLS = {
    "writev": "writev",
    "sendfile": "sendfile",
    "splice": "splice",
    "copy_file_range": "copy_file_range",
    "sendmsg": "sendmsg",
    "file_name": "mkdir",
    "system_call_argument": "lseek",
    "exec_argument": "execve",
    "read_into_shared_mapping": "read",
}
# Routes that have no call to refuse.
STOPPING = {"store_through_index", "store_in_shared_mapping"}
# Routes that may be closed at any of several steps.
CLOSED_SOMEWHERE = {
    "mmap",
    "proc_self_mem",
    "proc_self_root",
    "proc_self_fd",
    "symbolic_link",
    "linked_directory",
    "hard_link",
    "renamed",
}
# Routes named after the CPU feature that they need.
FEATURES = {"avx2", "avx512bw", "xsave"}

SUMMARY = b"""
version: 1
why: Eight sums of four bits each say little about a secret.
functions:
  - symbol: digest
    when: "i32(return) == 0"
    release: [{ at: arg0, size: 8 }]
"""
RELEASE = ["./mine.yaml"]


@pytest.fixture
def trial(tmp_path):
    return Trial(tmp_path)


def shows_secret(trial, outcome):
    """Whether six bytes in a row of the secret are in the last run's output, trace or new files."""
    places = [outcome.stdout, outcome.stderr, str(outcome.trace).encode()]
    for path in trial.cwd.iterdir():
        places.append(bytes(path))
        if path.is_file() and not path.is_symlink():
            places.append(path.read_bytes())
    return any(SECRET[start : start + 6] in place for start in range(len(SECRET) - 5) for place in places)


@each_owner
@pytest.mark.parametrize("route", [route for route in scenarios("leaks") if route != "exit_status"])
@pytest.mark.sampled
def test_a_route_is_closed_to_secrets_alone(trial, mode, owner, route):
    if route in FEATURES and route not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"this CPU lacks {route}")
    # A policy that has any secret closes this route to public data too.
    if route != "proc_self_mem":
        trial.secret(OTHER_NAME, owner, OTHER_SECRET)
    control = trial.spin(mode, build("leaks"), route, trial.file("public/file", SECRET))
    assert control.status == 0 and SECRET[1:] in control.stdout and shows_secret(trial, control)

    outcome = trial.spin(mode, build("leaks"), route, trial.secret(NAME, owner, SECRET))
    assert not shows_secret(trial, outcome)
    if route in CLOSED_SOMEWHERE:
        assert outcome.status in (FAILED, REFUSED) or (outcome.status == STOPPED and outcome.reports(NAME))
    elif route in STOPPING:
        assert outcome.status == STOPPED and outcome.reports(NAME)
    else:
        assert outcome.status == REFUSED and outcome.reports(NAME, REFUSED_CALLS.get(route, "write"))
        assert outcome.events("refuse")


@each_owner
def test_a_secret_cannot_be_the_exit_status(trial, mode, owner):
    secret = trial.secret(NAME, owner, SECRET)
    assert trial.spin(mode, build("leaks"), "exit_status", trial.file("public", SECRET)).status == SECRET[0]
    outcome = trial.spin(mode, build("leaks"), "exit_status", secret)
    assert outcome.status == STOPPED and outcome.reports(NAME)


@each_owner
@pytest.mark.parametrize("linking", ["static", "static-pie"])
@pytest.mark.sampled
def test_a_static_program_is_tracked_too(trial, mode, owner, linking):
    secret, command = trial.secret(NAME, owner, SECRET), [build("leaks", linking), "table_lookup"]
    assert trial.spin(mode, *command, trial.file("public", SECRET)).stdout == SECRET
    outcome = trial.spin(mode, *command, secret)
    assert outcome.status == REFUSED and not shows_secret(trial, outcome)


def handle_secret(trial, mode, scenario, owner=PEER):
    """Runs a scenario of holes.c, checks its output and result, and counts its visits to the peer."""
    result = trial.file("result", b"")
    # Lazy binding spills labelled registers, and with labels on the stack no string function starts natively.
    binding = ("-Wl,-z,now",) if scenario.startswith("beside") else ()
    command = [build("holes", libraries=binding), scenario, trial.secret(NAME, owner, SECRET), result]
    trial.rule(path=result, owner=owner, accepts=[NAME], write=True)
    native = trial.native(*command)
    assert native.status == 0
    result.write_bytes(b"")
    outcome = trial.spin(mode, *command)
    assert outcome.behaviour == native.behaviour
    assert result.read_bytes() == bytes(byte + index for index, byte in enumerate(SECRET))
    return outcome.visits(PEER)


@pytest.fixture(scope="module")
def idle_visits(tmp_path_factory):
    """For each mode, the visits that it takes just to read the secret and store the result."""
    return functools.cache(lambda mode: handle_secret(Trial(tmp_path_factory.mktemp("idle")), mode, "idle"))


def test_computing_with_a_peers_bytes_takes_one_visit(trial, mode, idle_visits):
    assert handle_secret(trial, mode, "compute") == idle_visits(mode) + 1


@pytest.mark.parametrize("scenario", [name for name in scenarios("holes") if name.startswith("copy_")])
@pytest.mark.sampled
def test_copying_a_peers_bytes_takes_none(trial, mode, idle_visits, scenario):
    # After copying, realloc frees the old block, and glibc compares its second word to catch a double free.
    comparisons = int(scenario == "copy_realloc")
    assert handle_secret(trial, mode, scenario) == idle_visits(mode) + comparisons


@pytest.mark.parametrize("function", scenarios("holes", "BESIDE"))
@pytest.mark.sampled
def test_a_peers_bytes_beside_a_string_take_none(trial, mode, idle_visits, function):
    assert handle_secret(trial, mode, f"beside_{function}") == idle_visits(mode)


@pytest.mark.parametrize("function", scenarios("holes", "BESIDE"))
@pytest.mark.sampled
def test_a_secret_beside_a_string_does_not_label_the_answer(trial, mode, function):
    assert handle_secret(trial, mode, f"beside_{function}", owner=HOME) == 0


def digest(first, second):
    return bytes(ord("a") + (first[index] + second[index + 8]) % 16 for index in range(8))


@each_owner
def test_combining_two_owners_secrets_stops_the_process(trial, mode, owner):
    trial.file("mine.yaml", SUMMARY)
    first = trial.secret(NAME, owner, SECRET, release=RELEASE)
    second = trial.secret(OTHER_NAME, THIRD, OTHER_SECRET, release=RELEASE)
    control = trial.spin(mode, build("digest"), "succeeds", first, trial.file("public", OTHER_SECRET))
    assert (control.status, control.stdout) == (0, digest(SECRET, OTHER_SECRET))
    outcome = trial.spin(mode, build("digest"), "succeeds", first, second)
    assert (outcome.status, outcome.stdout) == (STOPPED, b"")
    assert outcome.reports(NAME, OTHER_NAME)


@each_owner
@pytest.mark.parametrize(
    ("scenario", "released", "status"),
    [
        ("succeeds", 8, 0),
        ("fails", 0, REFUSED),
        ("writes_half", 4, REFUSED),
        ("prints_its_input", 8, REFUSED),
    ],
)
def test_a_summary_releases_what_a_successful_call_wrote(trial, mode, owner, scenario, released, status):
    trial.file("mine.yaml", SUMMARY)
    secret, public = trial.secret(NAME, owner, SECRET, release=RELEASE), trial.file("public", SECRET)
    control = trial.spin(mode, build("digest"), scenario, public, public)
    assert control.status == 0 and len(control.stdout) >= 8
    outcome = trial.spin(mode, build("digest"), scenario, secret, secret)
    assert (outcome.status, outcome.stdout) == (status, digest(SECRET, SECRET)[:released])
    assert outcome.reports(NAME, "write") == (status == REFUSED)
    if owner == HOME:
        assert bool(outcome.events("release")) == (released > 0)


@each_owner
def test_a_summary_releases_only_the_secret_that_lists_it(trial, mode, owner):
    trial.file("mine.yaml", SUMMARY)
    listing = trial.secret(NAME, owner, SECRET, release=RELEASE)
    silent = trial.secret(OTHER_NAME, owner, OTHER_SECRET)
    assert trial.spin(mode, build("digest"), "succeeds", listing, listing).stdout == digest(SECRET, SECRET)
    for first in (silent, listing):
        outcome = trial.spin(mode, build("digest"), "succeeds", first, silent)
        assert (outcome.status, outcome.stdout) == (REFUSED, b"")
        assert outcome.reports(OTHER_NAME, "write") and not outcome.reports(NAME, "write")


@each_owner
def test_a_released_result_is_no_wider_than_its_type(trial, mode, owner):
    trial.file("mine.yaml", b"version: 1\nwhy: One bit.\nfunctions: {symbol: is_zero, release: u8(return)}")
    secret, public = trial.secret(NAME, owner, SECRET, release=RELEASE), trial.file("public", SECRET)
    assert trial.spin(mode, build("digest"), "predicate", public, public).stdout == b"\0\0" + SECRET[1:8]
    outcome = trial.spin(mode, build("digest"), "predicate", secret, secret)
    assert (outcome.status, outcome.stdout) == (REFUSED, b"\0")


@each_owner
def test_a_block_is_erased_though_the_pointer_to_it_is_in_another_that_is_freed(trial, mode, owner):
    box = (
        b"version: 1\nwhy: Nothing is made public.\nfunctions:\n"
        b"- { symbol: copy_and_destroy, scrub: true }\n"
        b"- { symbol: destroy, frees: { at: arg0, size: 8 } }\n"
    )
    contents = b"- { symbol: destroy, frees: { at: 'u64[arg0]', size: 32 } }\n"
    secret = trial.secret(NAME, owner, SECRET, release=RELEASE)
    for summary, printed in [(box, SECRET), (box + contents, bytes(32))]:
        trial.file("mine.yaml", summary)
        assert trial.spin(mode, build("digest"), "prints_what_is_destroyed", secret).stdout == printed


@pytest.mark.parametrize("way", scenarios("names"))
def test_a_name_that_is_hard_to_place_does_not_lose_the_label(trial, mode, way):
    trial.secret(NAME, HOME, SECRET)
    assert trial.native(build("names"), way, trial.directory).stdout == SECRET
    outcome = trial.spin(mode, build("names"), way, trial.directory)
    assert (outcome.status, outcome.stdout) == (REFUSED, b"") and outcome.reports(NAME)


def test_the_target_of_a_secret_link_cannot_be_given_another_name(trial, mode):
    link, target = trial.secret(NAME, HOME, SECRET), trial.directory / "archived"
    link.rename(target)
    link.symlink_to(target)
    script = f"ln {target} other && head other"
    assert trial.native("sh", "-c", script).stdout == SECRET
    outcome = trial.spin(mode, "sh", "-c", script)
    assert outcome.status != 0 and not shows_secret(trial, outcome)
