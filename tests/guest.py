"""Builds the programs in guests/, and runs commands natively or under `spin --policy`."""

import functools
import json
import os
import re
import signal
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

SOURCES = Path(__file__).parent / "guests"
SPIN = Path(__file__).parent.parent / "target/release/spin"
HOME, PEER, THIRD = "cdn", "customer", "partner"
MODES = {"on-demand": [], "always": ["--track", "always"]}
LINKINGS = {"dynamic": [], "static": ["-static"], "static-pie": ["-static-pie"]}
TIMEOUT = 60

_built = tempfile.TemporaryDirectory(prefix="guests-")


@functools.cache
def build(name, linking="dynamic", libraries=()):
    """Compiles a guest. Every library call in its source stays a call, and `push` is safe in its assembly."""
    program = Path(_built.name) / "-".join([name, linking, *map(str, libraries)]).replace("/", "-")
    options = [
        "-std=gnu2x",
        "-O1",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-fno-builtin",
        "-mno-red-zone",
        "-pthread",
    ]
    if linking != "dynamic" and "-lcrypto" in libraries:
        libraries = (*libraries, "-lz", "-lzstd")  # Debian 13's needs them.
    command = ["cc", *options, *LINKINGS[linking], "-o", program, SOURCES / f"{name}.c", *libraries]
    subprocess.run(command, check=True, timeout=TIMEOUT)
    return program


@functools.cache
def build_go(name):
    program = Path(_built.name) / Path(name).name
    offline = {**os.environ, "CGO_ENABLED": "0", "GOPROXY": "off"}
    subprocess.run(
        ["go", "build", "-o", program, SOURCES / f"{name}.go"], check=True, env=offline, timeout=600
    )
    return program


def scenarios(name, macro="SCENARIO"):
    """The names that a guest's source gives to `macro`."""
    found = re.findall(rf"^{macro}\((\w+)", (SOURCES / f"{name}.c").read_text(), re.MULTILINE)
    assert found
    return found


@dataclass
class Outcome:
    status: int
    stdout: bytes
    stderr: bytes
    trace: list = field(default_factory=list)

    @property
    def behaviour(self):
        """What must not depend on Spin: status, output and the program's own messages."""
        own = [line for line in self.stderr.splitlines() if not line.startswith(b"spin: ")]
        return self.status, self.stdout, own

    def events(self, kind):
        return [event for event in self.trace if event["event"] == kind]

    def visits(self, domain):
        return sum(move["to"] == domain for move in self.events("migrate"))

    def reports(self, *words):
        """Whether one of Spin's messages has all these words."""
        messages = [line for line in self.stderr.decode().splitlines() if line.startswith("spin: ")]
        return any(all(word in message for word in words) for message in messages)


class Trial:
    """A directory with a policy for three domains. Each command starts in an empty directory inside it."""

    def __init__(self, directory, wrapper=(), timeout=TIMEOUT):
        """`wrapper` is put before every command."""
        self.directory = directory.resolve()
        self.wrapper = wrapper
        self.timeout = timeout
        self.domains = {HOME: {}, PEER: {"exclusive": False}, THIRD: {"exclusive": False}}
        self.secrets = {}
        self.rules = []
        self.cwd = None
        # Most guests check what they have computed from a secret, and so branch on it.
        self.branches = "public"

    def file(self, name, content):
        path = self.directory / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        return path

    def rule(self, **fields):
        self.rules.append(fields)

    def secret(self, name, owner, content, **fields):
        """Declares a secret, and returns the file that holds it."""
        path = self.file(f"private/file-{len(self.secrets)}", content)
        self.secrets[name] = {"owner": owner, **fields}
        self.rule(path=path, owner=owner, secret=name)
        return path

    def native(self, *command, stdin=b""):
        self.cwd = Path(tempfile.mkdtemp(prefix="run-", dir=self.directory))
        with subprocess.Popen(
            [str(word) for word in [*self.wrapper, *command]],
            cwd=self.cwd,
            env={**os.environ, "LC_ALL": "C"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        ) as process:
            try:
                stdout, stderr = process.communicate(stdin, timeout=self.timeout)
            except BaseException:
                os.killpg(process.pid, signal.SIGKILL)
                raise
        return Outcome(process.returncode, stdout, stderr)

    def spin(self, mode, *command, stdin=b"", traced=True):
        trace = self.file("trace.jsonl", b"")
        options = ["--policy", self.policy(), *(["--trace", trace] if traced else []), *MODES[mode]]
        outcome = self.native(SPIN, *options, "--", *command, stdin=stdin)
        outcome.trace = [json.loads(line) for line in trace.read_text().splitlines()]
        print(outcome.stderr.decode(errors="replace"), *outcome.trace, sep="\n")
        return outcome

    def policy(self):
        """The process moves for each of a peer's secrets and resources, unless its fields say otherwise."""
        by_calls = [name for name, fields in self.secrets.items() if fields.get("visits") == "call"]
        policy = {
            "version": 1,
            "home": HOME,
            "domains": self.domains,
            "secrets": {
                name: fields
                if name in by_calls
                else {"visits": "process", "branches": self.branches, **fields}
                for name, fields in self.secrets.items()
            },
            "resources": [
                rule if rule.get("secret") in by_calls else {"access": "migrate", **rule}
                for rule in self.rules
            ],
        }
        return self.file("policy.yaml", json.dumps(policy, indent=2, default=str).encode())
