"""Hosts that boot systemd, on a throwaway copy of this machine's files, for trying packages and units.

A machine's root is an overlay that keeps its changes in memory. It has its own /dev, a cgroup made for it,
and boots with the kernel's settings read-only. Nothing starts at boot but the journal.
"""

from pathlib import Path

from lab.hosts import Host, Lab, wait_until


class Machine(Host):
    def __init__(self, name: str, number: int, logs: Path) -> None:
        super().__init__(name, number, logs)
        wait_until(self._has_booted, f"systemd on {name}")
        # systemd tunes the kernel only as it starts. CRIU must set the next ids of namespaces that it makes.
        self.run("mount", "--bind", "/proc/sys/kernel", "/proc/sys/kernel")
        self.run("mount", "-o", "remount,bind,rw", "/proc/sys/kernel")

    def _boot(self, namespaces: list[str]) -> list[str]:
        return [str(Path(__file__).with_name("boot")), self.name, str(self._logs), *namespaces]

    def _has_booted(self) -> bool:
        return self.run("systemctl", "is-active", "lab.target", check=False).returncode == 0


class Machines(Lab):
    kind = Machine
