"""`spin doctor PROGRAM`, and the README's table of what calls serve."""

import importlib
import inspect
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from guest import SPIN
from libraries import USERS

README = Path(__file__).parent.parent / "README.md"
OPERATIONS = ["sign", "decrypt", "hmac", "aws/sigv4", "scram"]
# A program of each row of the table, as the tests of calls run it.
PROGRAMS = {
    "OpenSSL 3": lambda: "node",
    "GnuTLS": lambda: USERS["GnuTLS"]()[0],
    "Go": lambda: USERS["Go"]()[0],
    "OpenSSH": lambda: "/usr/sbin/sshd",
    "libcurl": lambda: "curl",
    "libpq": lambda: max(Path("/usr/lib/postgresql").glob("*/bin/psql")),
}


def doctor(program):
    return subprocess.run([SPIN, "doctor", program], capture_output=True, text=True, timeout=60)


def claims():
    """The marks by which the tests of calls say what they show."""
    for name in ("calls", "call_signing", "call_libraries", "call_credentials"):
        for test in vars(importlib.import_module(f"test_{name}")).values():
            marks = list(getattr(test, "pytestmark", [])) if inspect.isfunction(test) else []
            cases = [case for mark in marks if mark.name == "parametrize" for case in mark.args[1]]
            marks += [it.mark for case in cases for it in getattr(case, "marks", [])]
            yield from (mark for mark in marks if mark.name == "serves")


def cells(library):
    """The programs that are tested on a library, and then a cell for each operation."""
    marks = [mark for mark in claims() if mark.args[0] == library]
    programs = sorted({mark.args[2] for mark in marks} - {None}, key=lambda it: it.strip("`").lower())

    def cell(operation):
        builds = {mark.kwargs.get("only_on_13", False) for mark in marks if mark.args[1] == operation}
        return "✓" if False in builds else "from Debian 13" if builds else ""

    return [", ".join(programs), *map(cell, OPERATIONS)]


def test_the_readme_has_the_table_that_the_tests_make():
    rows = [["Library", "Tested with", *(f"`{it}`" for it in OPERATIONS)], ["---"] * (2 + len(OPERATIONS))]
    rows += [[library, *cells(library)] for library in PROGRAMS]
    table = "".join(f"| {' | '.join(row)} |\n".replace("  ", " ") for row in rows)
    assert {mark.args[0] for mark in claims()} == set(PROGRAMS)
    assert f"\n\n{table}\n" in README.read_text(), f"README.md should have:\n{table}"


@pytest.mark.parametrize("library", PROGRAMS)
def test_the_doctor_says_what_the_tests_show(library):
    served = [name for name, cell in zip(OPERATIONS, cells(library)[1:], strict=True) if cell]
    outcome = doctor(PROGRAMS[library]())
    assert outcome.returncode == 0 and re.search(
        rf"^  {library} in \S+: {', '.join(served)}$", outcome.stdout, re.MULTILINE
    )


def test_a_program_that_calls_do_not_serve_is_told_so(tmp_path):
    sodium, plain = doctor("/usr/lib/x86_64-linux-gnu/libsodium.so.23"), doctor("true")
    assert sodium.returncode == plain.returncode == 1 and "links no library that calls serve" in plain.stdout
    assert re.search("libsodium in .*: not served", sodium.stdout)
    (script := tmp_path / "script").write_text("#!/usr/bin/env node\r\n")
    assert doctor(script).stdout == doctor(shutil.which("node")).stdout
    assert "is not found" in doctor("no-such-program").stderr and "is no program" in doctor(README).stderr
