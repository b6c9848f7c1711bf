"""The lab itself: other tests are only as good as its hosts and its search."""

import base64
import mmap
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lab import Key, Search, Site
from lab.deployment import REPOSITORY
from lab.leaks import BLOCK
from lab.nginx import PAGE, STOCK

SECRET = random.Random(1).randbytes(32)


def test_hosts_reach_each_other_and_keep_their_own_files_and_processes(lab):
    key = Key(lab.customer, "P-256")
    site = Site(lab, lab.customer, key, settings=STOCK).ready()
    assert lab.cdn.run("curl", "-qs", "--noproxy", "*", lab.customer.address).stdout == PAGE
    assert lab.cdn.run("test", "-e", key.path, check=False).returncode == 1
    assert not key.path.exists()
    assert site.process.pid in lab.customer.pids()
    assert lab.cdn.pids() == [lab.cdn.init]


def test_a_search_of_a_hosts_files_outlasts_twins_that_come_and_go(lab):
    churn = """import os, shutil
while True:
    for number in range(20):
        os.makedirs(f"/run/spry.work/twin/{number}")
        open(f"/run/spry.work/twin/{number}/a", "w")
    shutil.rmtree("/run/spry.work/twin")"""
    kept, search = lab.cdn.file("/run/cdn/kept"), Search({"secret": SECRET})
    kept.write_bytes(SECRET)
    lab.cdn.spawn("/usr/bin/python3", "-c", churn).wait_until(lab.cdn.file("/run/spry.work").exists, "files")
    assert all(search.in_files(lab.cdn.own_files()) for _ in range(2000))
    with pytest.raises(FileNotFoundError):
        search.in_files([kept.with_name("mistyped")])


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_lab_leaves_nothing(ending):
    script = """if True:
        from lab.hosts import Lab, main
        def script():
            with Lab() as lab:
                sleeper = lab.cdn.spawn("sleep", 60)
                print(lab.directory, f"/proc/{sleeper.pid}", f"/proc/{lab.customer.init}", flush=True)
                sleeper.wait()
        main(script)"""
    with subprocess.Popen([sys.executable, "-Bc", script], cwd=REPOSITORY, stdout=subprocess.PIPE) as child:
        parts = [Path(word.decode()) for word in child.stdout.readline().split()]
        assert [part.exists() for part in parts] == [True] * 3
        child.send_signal(ending)
        assert child.wait(20) == 128 + ending
    assert not any(part.exists() for part in parts)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("raw", SECRET[5:13]),
        ("reversed", SECRET[5:13][::-1]),
        ("raw hex", SECRET[5:13].hex().encode()),
        ("raw hex", SECRET[5:13].hex().upper().encode()),
        *(("raw base64", base64.b64encode(b"?" * phase + SECRET[5:16])) for phase in range(3)),
    ],
)
def test_the_search_finds_a_fragment_in_any_form_at_any_offset(tmp_path, form, text):
    search, path = Search({"secret": SECRET}), tmp_path / "file"
    for offset in range(BLOCK - 16, BLOCK):
        path.write_bytes(bytes(offset) + text)
        assert search.in_files([path]) == {f"secret ({form}) in {path}"}
    assert not search.in_bytes(SECRET[:7] + b"...." + SECRET[9:16])


def test_the_search_reads_locked_pages_of_a_huge_mapping(lab):
    script = f"""if True:
        import ctypes, mmap, signal, sys
        huge = mmap.mmap(-1, 1 << 44, flags={mmap.MAP_PRIVATE | 0x4000})  # MAP_NORESERVE
        open(sys.argv[1], "rb", buffering=0).readinto(memoryview(huge)[1 << 43 :][:32])
        ctypes.CDLL(None).mprotect(ctypes.byref(ctypes.c_char.from_buffer(huge, 1 << 43)), 4096, 0)
        print("locked", flush=True)
        signal.pause()"""
    (lab.directory / "secret").write_bytes(SECRET)
    holder = lab.cdn.spawn(sys.executable, "-c", script, lab.directory / "secret")
    holder.wait_for_output("locked")
    assert Search({"secret": SECRET}).in_memory(lab.cdn.pids()) == {f"secret (raw) in process {holder.pid}"}


@pytest.mark.parametrize("kind", ["RSA-2048", "P-256", "Ed25519"])
def test_the_search_finds_native_nginxs_key_and_no_other(lab, kind):
    key, other = Key(lab.customer, kind), Key(lab.cdn, kind)
    site = Site(lab, lab.customer, key).ready()
    assert Search(key.secret_numbers()).in_memory([site.process.pid])
    assert not Search(key.secret_numbers()).in_files([site.certificate])
    assert not Search(other.secret_numbers()).in_memory([site.process.pid])
