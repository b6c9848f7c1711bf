"""A host's own settings for CRIU are for its other uses, and must not reach Spry's dumps and restores."""

from lab import Deployment, Lab, policy
from lab.deployment import SPRY

RULES = "resources:\n- { path: /run/customer/note, owner: customer, access: migrate }\n"
OVERLAY = """mkdir -p /run/upper/criu /run/overlay &&
echo no-such-option > /run/upper/criu/default.conf &&
mount -t overlay -o lowerdir=/etc,upperdir=/run/upper,workdir=/run/overlay etc /etc"""


def test_a_process_moves_whatever_the_hosts_settings_say(lab: Lab) -> None:
    for host in lab.hosts:
        host.run("sh", "-c", OVERLAY)
    beside = SPRY.with_name("criu")
    control = lab.cdn.run(beside if beside.exists() else "criu", "check", check=False)
    assert control.returncode and "no-such-option" in control.stdout + control.stderr

    deployment = Deployment(lab, policy(lab, RULES))
    deployment.serve()
    lab.customer.file("/run/customer/note").write_text("hello")
    assert lab.cdn.run(*deployment.spin(), "cat", "/run/customer/note").stdout == "hello"
    assert deployment.trace.moves()
