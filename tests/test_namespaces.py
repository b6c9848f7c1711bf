"""Both kinds of visit work from a process with namespaces of its own, which can reach only Spry's socket."""

from pathlib import Path

import pytest
from test_operating import status
from test_privilege import ALICE, as_user, for_alice, public

from lab import Key, Search, Site, hosts, policy, wait_until
from lab.deployment import SPIN, STATE
from lab.nginx import CALLS, PAGE, POLICY

ALL = ["--mount", "--pid", "--fork", "--mount-proc", "--net", "--ipc", "--uts", "--cgroup", "--time"]
KINDS = ["mnt", "pid", "net", "ipc", "uts", "cgroup", "time", "user"]


def contained(lab):
    """Runs a command as the first process of a user's container, whose /run has only Spry's directory."""
    set_up = f"""mount --bind {STATE} /mnt && mount -t tmpfs none /run && mkdir {STATE} &&
                 mount --move /mnt {STATE} && ip link set lo up && exec "$@" """
    unshare = ["unshare", "--map-current-user", "--keep-caps", *ALL]
    return [*as_user(ALICE), *unshare, "sh", "-c", set_up, "sh", public(lab, SPIN), "--"]


@pytest.mark.parametrize("text", [CALLS, POLICY], ids=["calls", "moving"])
def test_nginx_signs_from_a_container(lab, deploy, text):
    deployment, key = deploy(for_alice(text)), Key(lab.customer, "P-256")
    # nginx writes beside its configuration.
    own = ["sh", "-c", f'chown {ALICE} {lab.directory}/cdn-site-*; exec "$@"', "sh"]
    site = Site(lab, lab.cdn, key, [*own, *contained(lab)])
    children = Path(f"/proc/{site.process.pid}/task/{site.process.pid}/children")
    site.process.wait_until(lambda: children.read_text() and (site.directory / "nginx.pid").exists(), "nginx")
    nginx = int(children.read_text())
    for kind in KINDS:
        assert (
            Path(f"/proc/{nginx}/ns/{kind}").readlink() != Path(f"/proc/{lab.cdn.init}/ns/{kind}").readlink()
        )

    def fetch():
        inside = hosts.status(nginx, "NSpid")[-2]
        curl = ["curl", "-qsS", "--noproxy", "*", "--cacert", site.certificate, "https://localhost/"]
        return lab.cdn.run("nsenter", "--net", f"--target={inside}", *curl, check=False).stdout

    site.process.wait_until(lambda: fetch() == PAGE, "a page", 20)
    search = Search(key.secret_numbers())
    holders = lab.customer.twins() if text == POLICY else lab.customer.executors()
    assert search.in_memory(holders) and not search.in_memory(lab.cdn.pids())

    deployment.sprys["cdn"].stop()
    deployment.serve(lab.cdn)
    wait_until(lambda: fetch() == PAGE, "a page after Spry's restart")


@pytest.mark.parametrize("access", ["forward", "migrate"])
def test_rules_and_mapped_files_go_by_the_containers_paths(lab, deploy, access):
    """The program, its directory and the rule's path are all where only the container has anything."""
    lab.customer.file("/run/customer/note").write_text("hello")
    rule = f"{{ path: /run/inside/note, at: /run/customer/note, owner: customer, access: {access} }}"
    deploy(for_alice(policy(lab, f"resources: [{rule}]")))
    script = "mkdir /run/inside && cd /run/inside && cp /bin/cat . && ./cat note"
    assert lab.cdn.run(*contained(lab), "sh", "-c", script).stdout == "hello"
    assert status(lab.customer)["peers"][0]["plantings"] == (access == "migrate")


def test_a_process_moves_from_an_overlay_that_its_host_also_has_mounted(lab, deploy):
    """As a container's root is."""
    lab.customer.file("/run/customer/note").write_text("hello")
    rule = "{ path: /run/customer/note, owner: customer, access: migrate }"
    deploy(policy(lab, f"resources: [{rule}]"))
    host = "cd /run/cdn && mkdir empty root && mount -t overlay -o lowerdir=empty:/ overlay root"
    container = f"""cd /run/cdn/root && touch ../spin && mount --rbind /run run && mount -t proc proc proc &&
                    mount --bind {SPIN} run/cdn/spin && pivot_root . mnt && exec "$@" """
    lab.cdn.run("sh", "-c", host)
    inside = ["unshare", "--mount", "sh", "-c", container, "sh", "/run/cdn/spin", "--"]
    assert lab.cdn.run(*inside, "cat", "/run/customer/note").stdout == "hello"
