"""Home's copy of the policy finds the summarised functions, so it must have all that the owner's has."""

import pytest
from guest import build

from lab import Deployment, policy

RULES = """
secrets:
  token: { owner: customer, visits: process, release: ./digest.yaml }
resources:
  - { path: /run/customer/token, owner: customer, secret: token }
"""
LAX = """
version: 1
why: Sums of four bits say little about a secret.
functions:
  - { symbol: digest, when: "i32(return) == 0", release: { at: arg0, size: 8 } }
"""
STRICT = LAX + "  - { symbol: digest, refuse: { input: { at: arg0, size: 8 }, return: -1 } }\n"
RENAMED = (
    LAX + "  - { object: digest-*, symbol: check, refuse: { input: { at: arg0, size: 8 }, return: -1 } }\n"
)


@pytest.mark.parametrize(
    ("homes", "owners", "released", "message"),
    [
        (LAX, LAX, 4, "refused write"),
        (STRICT, LAX, 0, "refused digest"),
        (LAX, STRICT, 0, "./digest.yaml, which cdn's copy of the policy lacks"),
        (RENAMED, RENAMED, 0, "relies on the entry of ./digest.yaml for check"),
    ],
    ids=["control", "home's is stricter", "the owner's is stricter", "a function has been renamed"],
)
def test_what_an_owners_summary_refuses_is_never_released(lab, homes, owners, released, message):
    lab.customer.file("/run/customer/token").write_bytes(b"Zq7vK2mXw9RtB4nLc8HyD3sFj6PgA5eU")
    deployment = Deployment(lab, policy(lab, RULES))
    text = deployment.policy.read_text()
    for host, summary in [(lab.customer, owners), (lab.cdn, homes)]:
        deployment.policy = lab.directory / f"{host.name}-copy/policy.yaml"
        deployment.policy.parent.mkdir()
        deployment.policy.write_text(text)
        deployment.policy.with_name("digest.yaml").write_text(summary)
        deployment.serve(host)
    command = [build("digest"), "writes_half", *["/run/customer/token"] * 2]
    outcome = lab.cdn.run(*deployment.spin(), *command, check=False)
    assert len(outcome.stdout) == released and message in outcome.stderr
