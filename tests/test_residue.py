"""The runtime's own doings let no secret out: checkpoints, the choice of pages to send, and recalls."""

import pytest
from guest import HOME, PEER, Trial, build, scenarios

from lab import Search
from lab.deployment import CAPTURE, policy

NAME, SECRET = "crown-jewels", b"Zq7vK2mXw9RtB4nLc8HyD3sFj6PgA5eU"
SCRUB = b"""version: 1
why: It releases nothing.
functions: { symbol: [copy_by_branching, spin_for_locks], scrub: true }
"""

RULES = """
secrets:
  crown-jewels: { owner: cdn }
resources:
  - { path: /run/cdn/secret, owner: cdn, secret: crown-jewels }
  - { path: /run/customer/pinned, owner: customer, access: migrate }
"""


@pytest.mark.parametrize("scenario", [name for name in scenarios("residue") if name.startswith("image_")])
def test_a_checkpoint_has_none_of_homes_secret(lab, deploy, scenario):
    spin = deploy(policy(lab, RULES), capture=True).spin()
    lab.customer.file("/run/customer/pinned").touch()
    search, received = Search({NAME: SECRET}), [lab.customer.file(CAPTURE)]

    def run(name):
        lab.cdn.file(f"/run/cdn/{name}").write_bytes(SECRET)
        lab.cdn.run(*spin, build("residue"), scenario, f"/run/cdn/{name}", "/run/customer/pinned")

    run("secret")
    assert not search.in_files(received)
    run("public")
    assert search.in_files(received)


def run(tmp_path, scenario, owner, **fields):
    """The outcomes of a scenario on a public file, and on a secret."""
    trial = Trial(tmp_path)
    trial.file("scrub.yaml", SCRUB)
    pinned, secret = trial.file("pinned", b""), trial.secret(NAME, owner, SECRET, **fields)
    trial.rule(path=pinned, owner=PEER)
    files = (trial.file("public", SECRET), secret)
    return [trial.spin("on-demand", build("residue"), scenario, file, pinned) for file in files]


@pytest.mark.parametrize("owner", [HOME, PEER])
def test_a_move_does_not_put_a_secret_back_over_what_the_kernel_wrote(tmp_path, owner):
    for outcome in run(tmp_path, "busy_buffer", owner):
        assert (outcome.status, outcome.stdout) == (0, b"nothing to hide.")


def test_a_page_that_a_secret_chose_to_read_is_not_sent(tmp_path):
    control, outcome = run(tmp_path, "sparse_table", PEER)
    assert control.stdout == SECRET[:1]
    assert (outcome.status, outcome.stdout) == (0, b"")


@pytest.mark.parametrize("scenario", ["interrupted_call", "watched_call"])
def test_signals_and_threads_wait_until_a_call_has_been_scrubbed(tmp_path_factory, scenario):
    _, control = run(tmp_path_factory.mktemp("control"), scenario, PEER)
    _, outcome = run(tmp_path_factory.mktemp("scrubbed"), scenario, PEER, release="./scrub.yaml")
    assert control.stdout == SECRET
    assert (outcome.status, outcome.stdout) == (0, bytes(len(SECRET)))


@pytest.mark.parametrize("owner", [HOME, PEER])
def test_a_call_that_scrubs_lets_the_holder_of_a_spin_lock_run(tmp_path, owner):
    for outcome in run(tmp_path, "spinning_call", owner, release="./scrub.yaml"):
        assert (outcome.status, outcome.stdout) == (0, b"locked\n")
