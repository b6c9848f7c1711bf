"""What the owner's machine allows a twin, and what is left there when planting fails."""

import itertools
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from guest import build

from lab import Deployment, Key, Site, policy, wait_until
from lab.deployment import SPIN, SPRY, STATE
from lab.hosts import LabError, status
from lab.nginx import PAGE, POLICY

TOKEN = "/run/customer/token"
LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
CRIU = SPRY.with_name("criu")
NUMBERS = itertools.count()


class Visitor:
    """A process at home that loads and uses the customer's token when told to."""

    def __init__(self, deployment, **env):
        cdn = deployment.lab.cdn
        pipe = cdn.private / f"orders-{next(NUMBERS)}"
        os.mkfifo(cdn.file(pipe))
        self.orders = cdn.file(pipe)
        self.process = cdn.spawn(*deployment.spin(), build("visitor"), "obey", TOKEN, pipe, env=env)

    def answers(self):
        return [line for line in self.process.output().split("\n")[:-1] if not line.startswith("spin: ")]

    def tell(self, order):
        """Its answer, or `None` if it ends first."""
        before = len(self.answers())
        with self.orders.open("r+b", buffering=0) as pipe:
            pipe.write(f"{order}\n".encode())
            wait_until(lambda: not self.process.running() or self.answers()[before:], f"an answer to {order}")
        return next(iter(self.answers()[before:]), None)

    def said(self, words):
        return any(words in line for line in self.process.output().splitlines() if line.startswith("spin: "))


def prepare(lab, twins="", code=""):
    lab.customer.file(TOKEN).write_bytes(b"Z" * 32)
    code = "".join(f"    {line}\n" for line in code.splitlines())
    rules = f"resources: [{{ path: {TOKEN}, owner: customer, secret: token }}]\n"
    text = policy(
        lab,
        f"{rules}secrets:\n  token:\n    owner: customer\n    visits: process\n    branches: public\n{code}",
    )
    return Deployment(lab, text.replace("customer: { a", f"customer: {{ twins: {{ {twins} }}, a"))


def start(lab, **settings):
    deployment = prepare(lab, **settings)
    deployment.serve()
    return deployment


def loaded(deployment):
    visitor = Visitor(deployment)
    assert visitor.tell("load") == "loaded", visitor.process.output()
    return visitor


def digests(lab, *files):
    return lab.cdn.run(SPRY, "digest", *files).stdout


def plantings(deployment):
    return sum(move.first for move in deployment.trace.moves())


def test_a_twin_of_roots_is_confined_and_is_stopped_while_idle(lab):
    deployment = start(lab)
    visitor = loaded(deployment)
    assert status(visitor.process.pid, "Uid")[0] == "0"
    (twin,) = lab.customer.twins()
    assert not {"0", *status(deployment.sprys["customer"].pid, "Uid")} & {*status(twin, "Uid")}
    facts = [status(twin, field) for field in ("CapPrm", "NoNewPrivs", "Seccomp")]
    assert facts == [["0" * 16], ["1"], ["2"]]
    assert re.search(r"Max open files +64 +64 ", Path(f"/proc/{twin}/limits").read_text())
    assert re.findall(r"(\S+):", Path(f"/proc/{twin}/net/dev").read_text())[0] == "lo"
    assert Path(f"/proc/{twin}/ns/net").readlink() != Path(f"/proc/{lab.customer.init}/ns/net").readlink()

    wait_until(lambda: status(twin, "State")[0] == "T", "the idle twin to be stopped")
    assert visitor.tell("use") == "used"
    assert lab.customer.twins() == [twin]


def test_a_new_twin_evicts_the_longest_idle_which_keeps_its_snapshot(lab):
    deployment, twins = start(lab, twins="most: 2"), []

    def arrival():
        visitor = loaded(deployment)
        twins.extend({*lab.customer.twins()} - {*twins})
        return visitor

    first, second = arrival(), arrival()
    assert first.tell("use") == "used"
    arrival()
    assert {*lab.customer.twins()} == {twins[0], twins[2]}
    assert second.tell("use") == "used"
    assert len(lab.customer.twins()) == 2 and twins[0] not in lab.customer.twins()


@pytest.mark.parametrize("idle", ["0s", "200ms"])
def test_an_idle_twin_expires_and_keeps_its_snapshot(lab, idle):
    deployment = start(lab, twins=f"idle: {idle}")
    visitor = loaded(deployment)
    for _ in range(2):
        wait_until(lambda: not lab.customer.twins(), "the twin to expire")
        before = plantings(deployment)
        assert visitor.tell("use") == "used"
        assert plantings(deployment) == before + 1


@pytest.mark.parametrize(
    ("twins", "allowed", "excessive", "cause"),
    [
        ("stay: 1s", "use", "linger", "stayed over 1s; the owner can raise `stay`"),
        ("memory: 128MiB", "fill 8", "fill 2000", "used over 128 MiB; the owner can raise `memory`"),
    ],
)
def test_a_twin_that_breaks_a_limit_is_ended(lab, twins, allowed, excessive, cause):
    visitor = loaded(start(lab, twins=twins))
    assert visitor.tell(allowed) == "used"
    assert visitor.tell(excessive) is None
    assert visitor.said(f"the twin in customer {cause}")
    wait_until(lambda: not lab.customer.twins(), "the twin to go")


def test_a_process_that_is_too_large_is_refused_before_it_is_sent(lab):
    deployment = prepare(lab, twins="memory: 64KiB")
    deployment.serve(capture=True)
    visitor = Visitor(deployment)
    assert visitor.tell("load") != "loaded"
    assert visitor.said("the owner can raise `memory`")
    assert lab.customer.file("/run/spry.capture").stat().st_size < 32 << 10


def test_the_owner_needs_neither_the_program_nor_the_same_libraries(lab, deploy):
    key = Key(lab.customer, "P-256")
    changes = lab.customer.file("/run/changes")
    libraries = changes / LIBRARIES.relative_to("/usr")
    for directory in (libraries, changes / "sbin"):
        directory.mkdir(parents=True)
    for absent in (changes / "sbin/nginx", libraries / "libpcre2-8.so.0"):
        os.mknod(absent, 0o20000, 0)  # How an overlay hides a file.
    shutil.copy(LIBRARIES / "libm.so.6", libraries / (LIBRARIES / "libcrypt.so.1").resolve().name)
    lab.customer.run("mount", "-n", "-t", "overlay", "-o", "lowerdir=/run/changes:/usr", "other", "/usr")
    for path in ("/usr/sbin/nginx", LIBRARIES / "libpcre2-8.so.0"):
        assert lab.cdn.file(path).exists() and not lab.customer.file(path).exists()

    listed = re.findall(r"- (\w+)", digests(lab, "nginx"))
    deployment = deploy(POLICY.replace("    release:", f"    code: {listed}\n    release:"))
    assert "among" in lab.cdn.run(SPIN, "check", deployment.policy).stdout
    site = Site(lab, lab.cdn, key, deployment.spin()).ready()
    assert site.curl().stdout == PAGE


def test_a_library_changed_by_one_byte_is_refused_by_name(lab):
    deployment = start(lab, code=digests(lab, build("visitor")))
    assert "warning" not in lab.cdn.run(SPIN, "check", deployment.policy).stdout
    library = Path(shutil.copy(LIBRARIES / "libc.so.6", lab.directory))
    elsewhere = {"LD_LIBRARY_PATH": str(lab.directory)}
    assert Visitor(deployment, **elsewhere).tell("load") == "loaded"

    content = bytearray(library.read_bytes())
    content[-1] ^= 1
    library.unlink()
    library.write_bytes(content)
    visitor = Visitor(deployment, **elsewhere)
    assert visitor.tell("load") == "Permission denied"
    assert visitor.said(f"{library} may not read secret token")
    assert visitor.said(lab.cdn.run("b2sum", "-l", 256, library).stdout.split()[0])


def test_a_snapshot_is_refused_to_code_that_came_later(lab):
    listed, unlisted = LIBRARIES / "libm.so.6", LIBRARIES / "libresolv.so.2"
    visitor = loaded(start(lab, code=digests(lab, build("visitor"), listed)))
    assert [visitor.tell(f"plug {listed}"), visitor.tell("use")] == ["plugged", "used"]
    assert [visitor.tell(f"plug {unlisted}"), visitor.tell("use")] == ["plugged", None]
    assert visitor.said(f"{unlisted} may not read secret token")


def test_digests_are_of_programs_only(lab):
    for name, cause in [("ldd", "name its interpreter"), ("no-such-program", "cannot read")]:
        refusal = lab.cdn.run(SPRY, "digest", name, check=False)
        assert refusal.returncode and cause in refusal.stderr and not refusal.stdout


def holdings(deployment):
    """Every host's processes and mounts, and what its Spry has on disk and open."""
    held = set()
    for host in deployment.lab.hosts:
        files = [path for path in host.file(STATE).rglob("*") if path.parent.name != "spry.vault"]
        mounts = Path(f"/proc/{host.init}/mounts").read_text().splitlines()
        descriptors = list(Path(f"/proc/{deployment.sprys[host.name].pid}/fd").iterdir())
        held |= {*host.pids(), *files, *mounts, *((host.name, count) for count in range(len(descriptors)))}
    return held


def fails_cleanly(deployment, cause):
    for spry in deployment.sprys.values():
        spry.wait_for_output("connected")
    before = holdings(deployment)
    attempt = deployment.lab.cdn.run(*deployment.spin(), "test", "-e", TOKEN, check=False)
    assert attempt.returncode and re.search(cause, attempt.stderr), attempt.stderr
    with suppress(LabError):
        wait_until(lambda: holdings(deployment) <= before, "all to be as it was", 20)
    assert not holdings(deployment) - before


def test_a_full_disk_is_named_and_leaves_nothing_behind(lab):
    deployment = prepare(lab)
    lab.customer.file(STATE).mkdir()
    lab.customer.run("mount", "-n", "-t", "tmpfs", "-o", "size=1m,mode=755", "small", STATE)
    deployment.serve()
    fails_cleanly(deployment, "customer cannot plant a twin: cannot store /.*No space left on device")
    lab.customer.run("mount", "-n", "-o", "remount,size=1g", STATE)
    loaded(deployment)


@pytest.mark.parametrize(
    ("side", "limit", "cause"),
    [
        ("cdn", "-f 64", "cdn cannot checkpoint the process: CRIU could not dump.*File too large"),
        (
            "customer",
            "-v 1000000",
            "customer cannot plant a twin: CRIU could not restore.*Unable to reserve memory",
        ),
    ],
    ids=["dump", "restore"],
)
def test_a_failed_criu_run_is_quoted_and_leaves_nothing_behind(lab, side, limit, cause):
    deployment = prepare(lab)
    criu, cramped = lab.directory / "criu", lab.directory / "cramped"
    criu.write_text(f"""#!/bin/sh
        if [ "$2" = swrk ] && [ -e {cramped} ]; then trap '' XFSZ; ulimit {limit}; fi
        exec {CRIU} "$@"
    """)
    criu.chmod(0o755)
    cramped.touch()
    for host in reversed(lab.hosts):
        deployment.serve(host, env={"SPRY_CRIU": str(criu)} if host.name == side else {})
    fails_cleanly(deployment, cause)
    cramped.unlink()
    loaded(deployment)
