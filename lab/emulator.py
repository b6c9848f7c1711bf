"""A small machine under QEMU's software emulation, for CPUs and kernels other than ours."""

import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from lab.deployment import REPOSITORY
from lab.hosts import Host, LabError, Process, Word, wait_until

PARTS = REPOSITORY / "build/emulator"
PATIENCE = 1200
KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 mitigations=off"

# `pivot_root` cannot leave the first root, so the script runs in a mount of it.
INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir /new && mount --bind / /new && cd /new && mount --move . / && exec chroot . sh /boot
"""
BOOT = """
mkdir -p /proc /sys /dev /run /tmp
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev; mount -t tmpfs run /run
chmod 1777 /tmp; mkdir /dev/pts /dev/shm; mount -t devpts pts /dev/pts
for module in {parts}/*.ko; do insmod $module; done
ip link set lo up; ip address add 10.0.2.15/24 dev eth0; ip link set eth0 up
ip route add default via 10.0.2.2
sh /script
poweroff -f
"""


def libraries(program: Path) -> list[Path]:
    listing = subprocess.run(["ldd", program], capture_output=True, text=True, timeout=60).stdout
    return [Path(name) for name in re.findall(r"(/\S+) \(0x", listing)]


def emulate(
    host: Host,
    directory: Path,
    cpu: str,
    files: Iterable[Path],
    script: str,
    port: int = 0,
    kernel: str = "kernel",
) -> Process:
    """Boots a machine that has `files` and their libraries where we do, and runs a script in it.

    It has no network but the host's `port`, which leads to its own. Only the default kernel has that.
    """
    if not (PARTS / kernel).exists():
        raise LabError("there is no kernel to emulate; run `make test-long`")
    root, image = directory / "emulated", directory / "emulated.cpio"
    wanted = [*files, Path("/bin/busybox"), Path("/etc/passwd"), Path("/etc/group"), *PARTS.glob("*.ko")]
    needed = [library for file in wanted for library in libraries(file)]
    for file in {*wanted, *needed}:
        copy = root / file.relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    for name, text in {"init": INIT, "boot": BOOT.format(parts=PARTS), "script": script}.items():
        (root / name).write_text(text)
        (root / name).chmod(0o755)
    subprocess.run(f"find . | busybox cpio -o -H newc >{image}", shell=True, cwd=root, check=True, timeout=60)
    forward = f",hostfwd=tcp:{host.address}:{port}-:{port}" if port else ""
    # With SMAP, QEMU before 9.1 takes `iretq` in a program for the kernel's.
    cpu += ",-smap"
    machine = f"-accel tcg -cpu {cpu} -m 1024 -no-reboot -nodefaults -display none -serial stdio".split()
    network = f"user,model=virtio-net-pci,restrict=on{forward}"
    boot: list[Word] = ["-kernel", PARTS / kernel, "-initrd", image, "-append", KERNEL_OPTIONS]
    return host.spawn("nice", "qemu-system-x86_64", *machine, "-nic", network, *boot, name="emulator")


def wait_for_output(machine: Process, text: str) -> None:
    wait_until(
        lambda: text in machine.output() or not machine.running(), f"the emulator's {text!r}", PATIENCE
    )
    if text not in machine.output():
        raise LabError(f"the emulator ended early:\n{machine.output()}")
