"""`cpu:` keeps programs to a baseline, and a peer needs only that. test_emulated.py has older CPUs."""

from pathlib import Path

import pytest
from guest import HOME, PEER, SPIN, Trial, build, build_go

from lab import Deployment, policy

CPUINFO = Path("/proc/cpuinfo").read_text()
V2 = {"glibc:sse4_2", "openssl:sse4_2", "go:popcnt"}
V3 = V2 | {"glibc:avx2", "openssl:avx2", "go:fma"}
LEVELS = {
    "x86-64-v2": V2,
    "x86-64-v3": V3,
    "[x86-64-v3, aes]": V3 | {"openssl:aes"},
    "x86-64-v4": V3 | {"glibc:avx512f", "openssl:avx512f"},
}
RULES = """
secrets: { data: { owner: customer, visits: process } }
resources: [{ path: /run/customer/data, owner: customer, secret: data }]
"""

pytestmark = pytest.mark.skipif("avx2" not in CPUINFO.split(), reason="this CPU lacks avx2")


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("launcher", [[], ["env", "-i"]], ids=["direct", "cleared"])
def test_libraries_keep_to_the_baseline(tmp_path, level, launcher):
    trial = Trial(tmp_path)
    text = f"version: 1\nhome: {HOME}\ncpu: {level}\ndomains: {{ {HOME}: {{}} }}"
    spin = [SPIN, "--policy", trial.file("policy.yaml", text.encode()), "--", *launcher]

    def used(*prefix):
        commands = [[build("features", libraries=("-lcrypto",)), "show"], [build_go("features")]]
        outcomes = [trial.native(*prefix, *command) for command in commands]
        assert all(outcome.behaviour[::2] == (0, []) for outcome in outcomes)
        return {name for outcome in outcomes for name in outcome.stdout.decode().split()}

    assert used() > V3
    assert used(*spin) == used() & LEVELS[level]


@pytest.mark.parametrize("cpu", [None, "x86-64-v3", "x86-64-v2"])
def test_a_peer_needs_only_what_is_in_use(lab, cpu):
    older = lab.directory / "cpuinfo"
    older.write_text(CPUINFO.replace(" avx2 ", " "))
    lab.customer.run("mount", "--bind", older, "/proc/cpuinfo")
    lab.customer.file("/run/customer/data").write_bytes(bytes(32))
    deployment = Deployment(lab, policy(lab, RULES + (f"cpu: {cpu}\n" if cpu else "")))
    deployment.serve()
    visit = lab.cdn.run(*deployment.spin(), build("mapped"), "visit", "/run/customer/data", check=False)
    if cpu == "x86-64-v2":
        assert visit.stdout == "home again\n" and deployment.trace.moves()
    else:
        complaint = (
            f"{PEER}'s CPU lacks avx2, which programs at cdn may use; put `cpu: x86-64-v2` in cdn's policy"
        )
        assert visit.returncode != 0 and complaint in visit.stderr and not deployment.trace.moves()
        deployment.sprys[PEER].wait_for_output("lacks avx2")
