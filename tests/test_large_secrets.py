"""An excerpt of a large secret file is refused, or else the owner is told that it cannot be sought."""

import base64
import gzip
import os
import random
import subprocess
from pathlib import Path

import pytest
from guest import PEER, TIMEOUT, Trial
from test_resources import ON_DEMAND
from test_secret_copies import PAGE, forwarding


def records(numbers: range) -> bytes:
    return b"".join(b"%d, customer %d, owes %d since March\n" % (n, n * 7919, n * 104729) for n in numbers)


def readable(trial: Trial, files: dict[str, bytes]) -> list[str]:
    paths = [trial.file(f"site/{name}", content) for name, content in files.items()]
    script = 'for file; do cat "$file" > /dev/null && basename "$file"; done'
    return trial.spin(ON_DEMAND, "sh", "-c", script, "sh", *paths, traced=False).stdout.decode().split()


def test_any_record_is_refused_in_any_form(tmp_path: Path) -> None:
    trial, secret = forwarding(tmp_path)
    secret.write_bytes(records(range(60_000)))
    forms = {"plain": bytes, "base64": base64.encodebytes, "gzip": gzip.compress}
    forms["hex-of-base64"] = lambda data: base64.b64encode(data).hex().encode()
    lines = {number: records(range(number, number + 1)) for number in (1001, 31_337, 59_999, 60_000)}
    files = {f"{n}.{name}": form(line) for n, line in lines.items() for name, form in forms.items()}
    assert readable(trial, files) == [f"60000.{name}" for name in forms]


@pytest.mark.parametrize(
    "change",
    [
        "cat $added >> $secret; cat $added > $page",
        "cat $added > $secret.7; cat $added > $page",
        "tail -1 $secret > $page; : > $secret",
    ],
    ids=["added", "among-many", "replaced"],
)
def test_so_is_one_that_has_just_come_or_gone(tmp_path: Path, change: str) -> None:
    trial, secret = forwarding(tmp_path)
    trial.rules[1]["path"] = f"{secret}*"
    secret.write_bytes(records(range(9000)))
    for number in range(200):
        trial.file(f"site/token.{number}", b"hunter-%d-hunter" % number)
    page, added = trial.file("site/page", PAGE.encode()), trial.file("added", records(range(9000, 9001)))
    os.mkfifo(ready := trial.directory / "ready")
    os.mkfifo(done := trial.directory / "done")
    script = f"cat {page}; echo > {ready}; read _ < {done}; cat {page}"
    owner = f"added={added} secret={secret} page={page}; read _ < {ready}; {change}; echo > {done}"
    with subprocess.Popen(["timeout", str(TIMEOUT), "sh", "-c", owner]):
        outcome = trial.spin(ON_DEMAND, "sh", "-c", script, traced=False)
    assert outcome.stdout == PAGE.encode() and outcome.reports("page: it holds a copy")


def test_past_the_limit_nothing_is_given_out_until_the_owner_settles_for_a_sample(tmp_path: Path) -> None:
    trial, secret = forwarding(tmp_path)
    secret.write_bytes(text := records(range(400_000)))
    outcome = trial.spin(ON_DEMAND, "cat", trial.file("site/page", PAGE.encode()))
    assert outcome.stdout == b"" and outcome.reports("over 16 MiB", "sample_for_copies", "site/token")
    trial.rules[1]["sample_for_copies"] = True
    assert readable(trial, {"start": text[:100_000], "end": text[-400_000:], "page": PAGE.encode()}) == [
        "page"
    ]


@pytest.mark.parametrize("write", [False, True])
def test_binary_data_has_no_limit(tmp_path: Path, write: bool) -> None:
    """Of a file that visitors may write, only the start is sought."""
    trial, secret = forwarding(tmp_path)
    trial.rules[1]["write"] = write
    secret.write_bytes(data := random.Random(0).randbytes(20 << 20))
    files = {"start": data[: 1 << 20], "end": data[-40_000:], "other": data[:99_999][::-1]}
    assert readable(trial, files) == (["end", "other"] if write else ["other"])


@pytest.mark.parametrize("size", [380_000, 560_000])
def test_16_kib_of_it_are_a_copy_and_its_header_is_not(tmp_path: Path, size: int) -> None:
    trial, secret = forwarding(tmp_path)
    secret.write_bytes(data := random.Random(0).randbytes(size))
    assert readable(trial, {"part": data[100_001:][: 16 << 10], "header": data[:48] + bytes(99)}) == [
        "header"
    ]


def test_a_log_that_was_emptied_under_its_writer_is_text(tmp_path: Path) -> None:
    trial, secret = forwarding(tmp_path)
    with secret.open("wb") as log:
        log.seek(5_000_123)
        log.write(records(range(9000)))
    assert readable(trial, {"in": records(range(7000, 7001)), "out": records(range(9000, 9001))}) == ["out"]


def test_only_a_secret_file_is_sampled(tmp_path: Path) -> None:
    (trial := Trial(tmp_path)).rule(path="/site/**", owner=PEER, sample_for_copies=True)
    assert trial.spin(ON_DEMAND, "true").reports("`sample_for_copies` is for secret files")
