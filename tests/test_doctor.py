"""`spin doctor PROGRAM`, and the README's table of what calls serve."""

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


@pytest.mark.parametrize("library", PROGRAMS)
def test_the_readme_says_what_the_doctor_does(library):
    (row,) = re.findall(rf"^\| \*\*{library}\*\*.*", README.read_text(), re.MULTILINE)
    served = [name for name, cell in zip(OPERATIONS, row.split("|")[2:], strict=False) if cell.strip()]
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
