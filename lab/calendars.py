"""The hosts, calendars and program of examples/calendars."""

import random
import shutil
import subprocess

from lab.deployment import REPOSITORY, Deployment
from lab.hosts import Lab

EXAMPLE = REPOSITORY / "examples/calendars"
PEOPLE = ("alice", "bob", "charlie")
HOURS = 7 * 24


class Meeting:
    HOSTS = ("office", "scheduler", *PEOPLE)

    def __init__(self, lab: Lab) -> None:
        self.hosts = {host.name: host for host in lab.hosts}
        self.program = lab.directory / "schedule"
        self.hosts["office"].run("cc", "-O1", "-o", self.program, EXAMPLE / "schedule.c")
        self.calendars: dict[str, bytes] = {}
        for name in PEOPLE[:2]:
            # Every third hour is busy, so that no stretch of a calendar is mere zeroes.
            busy = [hour % 3 == 0 or random.random() < 0.3 for hour in range(HOURS)]
            self.calendars[name] = bytes(random.randrange(128, 255) * taken for taken in busy)
            self.hosts[name].file(f"/run/{name}/calendar").write_bytes(self.calendars[name])
        shutil.copy(EXAMPLE / "common-hours.yaml", lab.directory)
        self.deployment = Deployment(lab, (EXAMPLE / "policy.yaml").read_text())
        self.deployment.serve(capture=True)

    def schedule(self, *recipients: str) -> subprocess.CompletedProcess[str]:
        """Runs the program, which tries to put the answer in each recipient's inbox."""
        files = [f"/run/{name}/calendar" for name in self.calendars]
        files += [f"/run/{name}/inbox" for name in recipients]
        return self.hosts["office"].run(*self.deployment.spin(), self.program, *files, check=False)

    def inbox(self, name: str) -> bytes:
        return self.hosts[name].file(f"/run/{name}/inbox").read_bytes()
