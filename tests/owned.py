"""One secret of the customer's that is used by calls, and programs at the CDN that use it."""

import json
from functools import cached_property

from lab import Deployment, Search, policy
from lab.audit import audited


class Owned:
    """Every file in the customer's private directory is the secret `s`. `rule` adds to the rule for them."""

    def __init__(self, lab, release, limits=None, **rule):
        self.lab, self.directory = lab, lab.customer.private
        secrets = {"s": {"owner": "customer", "release": release, **(limits or {})}}
        rules = [{"path": f"{self.directory}/*", "owner": "customer", "secret": "s", **rule}]
        text = f"secrets: {json.dumps(secrets, default=str)}\nresources: {json.dumps(rules)}\n"
        self.policy = audited(policy(lab, text))

    @cached_property
    def deployment(self):
        deployment = Deployment(self.lab, self.policy)
        deployment.serve(capture=True)
        return deployment

    def give(self, content, name="secret"):
        """Gives the path of a new file."""
        file = self.lab.customer.file(self.directory / name)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        file.chmod(0o600)
        return self.directory / name

    def share(self, name, content):
        """A file that every host has."""
        (path := self.lab.directory / name).write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return path

    def attempt(self, *command, **options):
        return self.lab.cdn.run(*self.deployment.spin(), *command, check=False, **options)

    def run(self, *command, **options):
        """The output of a program that works, and of which Spin has nothing to say."""
        outcome = self.attempt(*command, **options)
        assert outcome.returncode == 0 and "spin: " not in outcome.stderr, outcome.stderr
        return outcome.stdout

    def refusal(self, *command, **options):
        """What Spin says of a program that fails with no output."""
        outcome = self.attempt(*command, **options)
        assert outcome.returncode != 0 and outcome.stdout == "", outcome
        return "\n".join(line for line in outcome.stderr.splitlines() if line.startswith("spin: "))

    def native(self, *command, **options):
        """The output of a program that has the real files."""
        return self.lab.customer.run(*command, **options).stdout

    def spawn(self, port, *command, **options):
        """Starts a server at the CDN, and waits until it listens."""
        server = self.lab.cdn.spawn(*self.deployment.spin(), *command, **options)
        server.wait_until(lambda: self.lab.cdn.run("ss", "-Hltn", f"sport = :{port}").stdout, f"port {port}")
        return server

    def calls(self):
        """The operations that the last program asked for."""
        events = self.deployment.trace.events()
        return [it["operation"] for it in events if it["event"] == "migrate" and it["to"] == "customer"]

    def assert_hidden(self, secrets, **derived):
        """The executor has the secrets, as a control. Home has neither them nor what is derived."""
        search, lab = Search(secrets | derived), self.lab
        assert Search(secrets).in_memory(lab.customer.executors())
        assert all(search.in_bytes(b"..." + value) for value in derived.values())
        assert not search.in_memory(lab.cdn.pids()) and not search.in_files(lab.cdn.own_files())
