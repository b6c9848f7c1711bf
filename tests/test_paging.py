"""Every copy of a process sees the same memory, whatever the kernel does to its pages."""

import errno
from pathlib import Path

import pytest
from guest import HOME, PEER, Outcome, Trial, build
from test_travel import agree, command

HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
HAS_HUGE_PAGES = HUGE_PAGES.exists() and "[never]" not in HUGE_PAGES.read_text()


@pytest.fixture
def trial(tmp_path: Path) -> Trial:
    return Trial(tmp_path)


def run(trial: Trial, scenario: str, *words: Path) -> Outcome:
    return trial.spin("on-demand", build("travel/paging"), scenario, "unused", *words)


@pytest.mark.parametrize("owner", [PEER, HOME])
@pytest.mark.parametrize("scenario", ["guard_page", "every_advice", "lazy_free_of_a_files_page"])
def test_advice(trial: Trial, scenario: str, owner: str) -> None:
    outcome = agree(trial, "on-demand", *command(trial, owner, "paging", scenario))
    assert (outcome.visits(PEER) > 1) == (owner == PEER)


@pytest.mark.skipif(not HAS_HUGE_PAGES, reason="this machine has no transparent huge pages")
@pytest.mark.parametrize("scenario", ["from_before_the_first_visit", "from_later", "among_many"])
def test_a_zeroed_part_of_a_huge_page_is_zero_everywhere(trial: Trial, scenario: str) -> None:
    outcome = agree(trial, "on-demand", *command(trial, PEER, "paging", f"huge_page_{scenario}"))
    assert outcome.stdout == b"huge\n0\n9\n"


@pytest.mark.parametrize("owner", [PEER, HOME])
def test_home_gives_up_huge_pages_only_when_it_holds_a_secret(trial: Trial, owner: str) -> None:
    """A read at a secret index could otherwise get a huge page, which counts as written."""
    outcome = trial.spin("on-demand", *command(trial, owner, "paging", "huge_pages_near_a_secret"))
    before, after = outcome.stdout.splitlines()
    assert before.startswith(b"1 ")
    assert after == b"0 0" if owner == HOME else after.startswith(b"1 ")


def test_a_private_mapping_follows_its_file_abroad_too(trial: Trial) -> None:
    outcome = agree(trial, "on-demand", *command(trial, PEER, "paging", "private_file"))
    assert outcome.stdout == b"1 9\n2 9\n"
    assert sum(move["first"] for move in outcome.events("migrate")) == 3


def test_what_spin_does_not_know_fails_as_on_an_older_kernel(trial: Trial) -> None:
    words = run(trial, "unknown").stdout.decode().split()
    assert dict(zip(words[::2], map(int, words[1::2]), strict=True)) == {
        **dict.fromkeys(
            ["guard", "advice", "droppable", "mprotect", "mlockall", "personality"], errno.EINVAL
        ),
        **dict.fromkeys(["ignored", "layout", "query"], 0),
        "hugetlb": errno.ENOMEM,
        "validated": errno.EOPNOTSUPP,
    }


@pytest.mark.parametrize(("owner", "access"), [(PEER, "migrate"), (PEER, "forward"), (HOME, "migrate")])
def test_a_shared_mapping_never_has_a_files_old_bytes(trial: Trial, owner: str, access: str) -> None:
    assert run(trial, "shared_file", trial.file("plain", b"old")).stdout == b"mapped n\n"
    ruled = trial.file("ruled", b"old")
    trial.rule(path=ruled, owner=owner, access=access, write=True)
    outcome = run(trial, "shared_file", ruled)
    assert outcome.stdout == b"read n\n" and outcome.reports("mmap", "shared", "MAP_PRIVATE")
