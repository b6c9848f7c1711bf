"""What `spin` says when it is asked about a policy, or cannot start; and the switch between modes."""

import pytest
from guest import HOME, SPIN, Trial, build

from lab.nginx import POLICY

KEYS = {"$cdn": "A" * 43 + "=", "$customer": "B" * 42 + "A="}
RIVAL = "  - { path: /run/customer/*.key, owner: customer }\n  - { path: /run/customer/tls.*, owner: cdn }\n"


@pytest.fixture
def trial(tmp_path):
    return Trial(tmp_path)


def policy_text():
    text = POLICY
    for name, key in KEYS.items():
        text = text.replace(name, key)
    return text


def test_check_says_who_sees_what(trial):
    outcome = trial.native(SPIN, "check", trial.file("policy.yaml", policy_text().encode()))
    assert (outcome.status, outcome.stderr) == (0, b"")
    assert b"seen by customer\n  hidden from cdn\n" in outcome.stdout
    assert outcome.stdout.count(b"warning") == 1 and b"add `code:` to it" in outcome.stdout


@pytest.mark.parametrize(
    ("old", "new", "remedy"),
    [
        ("    format:", "    fromat:", "format"),
        ("    owner: customer\n    visits", "    owner: custmer\n    visits", "cdn and customer"),
        (KEYS["$customer"], "hunter2", "spry pubkey"),
        ("openssl/sign", "openssl/sing", "openssl/sign"),
        ("private-key\n", "private-key\n" + RIVAL, "narrow one"),
    ],
    ids=["field", "domain", "key", "summary", "overlap"],
)
def test_a_bad_policy_gets_file_line_and_remedy(trial, old, new, remedy):
    bad = policy_text().replace(old, new)
    changed = [
        number for number, text in enumerate(bad.splitlines(), 1) if text not in policy_text().splitlines()
    ]
    line = changed[-1]
    path = trial.file("policy.yaml", bad.encode())
    for command in (["check", path], ["--policy", path, "--", "true"]):
        outcome = trial.native(SPIN, *command)
        (message,) = outcome.stderr.decode().splitlines()
        assert outcome.status == 125
        assert message.startswith(f"spin: {path}:{line}: ") and remedy in message.split("; ", 1)[1]
        assert "hunter2" not in message


def test_an_absent_spry_gets_one_message(trial):
    outcome = trial.native(SPIN, "--spry", trial.directory / "none.sock", "--", "true")
    assert outcome.status == 125 and len(outcome.stderr.splitlines()) == 1
    assert outcome.reports("none.sock", "spry serve")


def test_a_thread_goes_native_again_each_time_that_it_leaves_a_secret_alone(trial):
    def stretches(mode, file):
        outcome = trial.spin(mode, build("residue"), "touch_now_and_then", file)
        assert outcome.status == 0
        return outcome.events("exit")[0]["tracked_stretches"]

    secret, public = trial.secret("key", HOME, bytes(32)), trial.file("public", bytes(32))
    assert stretches("on-demand", secret) >= stretches("on-demand", public) + 100
    assert stretches("always", secret) == 1
