"""The system's sshd as examples/ssh-host-key sets it up, and a client for it."""

import base64
import hashlib
import subprocess
from collections.abc import Sequence
from pathlib import Path

from lab.deployment import REPOSITORY
from lab.hosts import Host, Word

EXAMPLE = REPOSITORY / "examples/ssh-host-key"
POLICY = (EXAMPLE / "policy.yaml").read_text()
SYSTEMS = ("/usr/sbin/sshd",)
USER, UID, HOME = "guest", 64000, Path("/run/guest")


def keygen(host: Host, path: Path, kind: str = "ed25519") -> str:
    """Makes a key, and returns its public half."""
    host.run("ssh-keygen", "-q", "-t", kind, "-N", "", "-C", "example", "-f", path)
    return host.file(f"{path}.pub").read_text()


class HostKey:
    def __init__(self, owner: Host, kind: str = "ed25519") -> None:
        self.path = owner.private / "ssh_host_key"  # As the owner sees it.
        self.file = owner.file(self.path)  # As we see it.
        self.public = keygen(owner, self.path, kind)

    def secret_numbers(self) -> dict[str, bytes]:
        """Of an Ed25519 key, whose seed comes just before the last copy of its public half."""
        encoding = base64.b64decode("".join(self.file.read_text().splitlines()[1:-1]))
        seed = encoding[: encoding.rindex(self.public_bytes())][-32:]
        return {"seed": seed, "expanded seed": hashlib.sha512(seed).digest()}

    def public_bytes(self) -> bytes:
        return base64.b64decode(self.public.split()[1])[-32:]


class Sshd:
    """sshd on a host, run natively or `under` Spin. The one user who may log in exists only on that host."""

    def __init__(
        self,
        host: Host,
        key: HostKey,
        under: Sequence[Word] = (),
        *options: Word,
        program: Sequence[Word] = SYSTEMS,
    ) -> None:
        self.host = host
        for directory in ("/run/sshd", HOME, HOME / ".ssh"):
            host.file(directory).mkdir(0o755)
        users = host.private / "passwd"
        host.file(users).write_text(
            f"{Path('/etc/passwd').read_text()}{USER}:*:{UID}:{UID}::{HOME}:/bin/sh\n"
        )
        host.run("mount", "-n", "--bind", users, "/etc/passwd")

        self.identity, self._known_hosts = host.private / "identity", host.private / "known_hosts"
        host.file(HOME / ".ssh/authorized_keys").write_text(keygen(host, self.identity))
        host.file(self._known_hosts).write_text(f"127.0.0.1 {key.public}")
        command: list[Word] = [*program, "-D", "-e", "-f", EXAMPLE / "sshd_config", *options]
        self.process = host.spawn(*under, *command, name="sshd")

    def ready(self) -> "Sshd":
        self.process.wait_for_output("Server listening")
        return self

    def ssh(self, command: str, identity: Path | None = None) -> subprocess.CompletedProcess[str]:
        """Logs in, if the server proves that it has the host key."""
        settings = [
            "BatchMode yes",
            "StrictHostKeyChecking yes",
            f"UserKnownHostsFile {self._known_hosts}",
            "GlobalKnownHostsFile none",
            "IdentityAgent none",
            f"IdentityFile {identity or self.identity}",
        ]
        options = [f"-o{setting}" for setting in settings]
        return self.host.run("ssh", "-F", "none", *options, f"{USER}@127.0.0.1", command, check=False)
