"""The servers in examples/. An example.toml gives the server's command, a client's, and its answer."""

import shlex
import shutil
import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path

from lab.deployment import REPOSITORY
from lab.hosts import Host, Lab, Word
from lab.keys import Key

EXAMPLES = REPOSITORY / "examples"


class Example:
    """A server on a host, run natively or `under` Spin, in a copy of its folder."""

    NAMES = tuple(sorted(path.parent.name for path in EXAMPLES.glob("*/example.toml")))

    def __init__(self, lab: Lab, host: Host, name: str, key: Key, under: Sequence[Word] = ()) -> None:
        directory = Path(tempfile.mkdtemp(prefix=f"{host.name}-{name}-", dir=lab.directory))
        shutil.copytree(EXAMPLES / name, directory, dirs_exist_ok=True)
        directory.chmod(0o755)
        (directory / "tls.crt").write_text(key.certificate)
        key.file.write_text(key.pem() + key.certificate)  # Some servers want both in one file.

        fields: dict[str, str] = tomllib.loads((directory / "example.toml").read_text())
        self.server, self.client, self.answer = fields["server"], fields["client"], fields["answer"]
        self.host = host
        self._there: list[Word] = ["env", "--chdir", directory]
        self.process = host.spawn(*self._there, *under, *shlex.split(self.server), name=name)

    def ready(self) -> "Example":
        self.process.wait_until(lambda: self.ask(check=False) == self.answer, "a first answer")
        return self

    def ask(self, check: bool = True) -> str:
        """Runs the client, which makes a full handshake and verifies the certificate."""
        return self.host.run(*self._there, *shlex.split(self.client), check=check).stdout.strip()
