"""What the Makefile installs. Real apt and systemd run on a machine that keeps every change to itself."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from lab.deployment import REPOSITORY
from lab.machines import Machine

SERVERS = {"apache2-bin", "haproxy", "lighttpd", "nginx", "openssh-server", "redis-server"}

# Makes packages and archives under /srv, and leaves apt with no other source.
ARCHIVES = r"""
set -euo pipefail
. /etc/os-release
rm -rf /etc/apt/sources.list /etc/apt/sources.list.d/* /var/lib/apt/lists/* /etc/apt/apt.conf.d/*

package() {  # NAME DEPENDS, with the postinst on standard input
    mkdir -p /srv/$1/DEBIAN /srv/pool
    printf 'Package: %s\nVersion: 1\nArchitecture: all\nMaintainer: x\nDescription: x\nDepends: %s\n' $1 $2 \
        >/srv/$1/DEBIAN/control
    { echo '#!/bin/sh -e'; cat; } | install /dev/stdin /srv/$1/DEBIAN/postinst
    dpkg-deb -Znone -b /srv/$1 /srv/pool >/dev/null
}

archive() {  # NAME ORIGIN
    local dist=/srv/$1/dists/$VERSION_CODENAME index=main/binary-amd64/Packages
    mkdir -p $dist/${index%/*} /srv/pool
    ln -s ../pool /srv/$1
    (cd /srv/$1; dpkg-scanpackages pool/ >$dist/$index 2>/dev/null)
    printf 'Origin: %s\nLabel: %s\nCodename: %s\nDate: %s\nSHA256:\n %s %s %s\n' $2 $2 $VERSION_CODENAME \
        "$(date -Ru)" $(sha256sum <$dist/$index | cut -c-64) $(stat -c%s $dist/$index) $index >$dist/Release
    echo "deb [trusted=yes arch=amd64] file:/srv/$1 $VERSION_CODENAME main" >>/etc/apt/sources.list
}
"""

# As with openssh-server and nginx, the service is not named after the package, and comes with a dependency.
# The postinst makes the calls that debhelper's does.
CHAT = r"""
mkdir -p /srv/chat-common/{etc/init.d,usr/lib/systemd/system}
cd /srv/chat-common
install /dev/stdin etc/init.d/talk <<END
#!/bin/sh
### BEGIN INIT INFO
# Provides: talk
# Default-Start: 2 3 4 5
# Default-Stop: 0 1 6
### END INIT INFO
END
cd usr/lib/systemd/system
printf '[Service]\nExecStart=sleep 600\n[Install]\nWantedBy=multi-user.target\nAlias=talkd.service\n' \
    >talk.service
printf '[Socket]\nListenStream=/run/talk\n[Install]\nWantedBy=sockets.target\n' >talk.socket
package chat-common dpkg <<END
update-rc.d talk defaults
deb-systemd-helper enable talk.service talk.socket
systemctl daemon-reload
deb-systemd-invoke start talk.socket talk.service
END
package chat-server chat-common </dev/null
package chat-broken chat-common <<<'exit 1'
archive debian Debian
"""

SERVICES = """
systemctl is-active talk.socket talk.service | sort -u || true
find /etc/systemd /etc/rc?.d -name 'talk*' -o -name 'S??talk' | sort
"""


def packages(*target):
    """All that a target of the Makefile would have apt install on a fresh machine, but for building CRIU."""

    def output(*command):
        return subprocess.check_output(command, cwd=REPOSITORY, text=True, timeout=60)

    groups = re.findall(r"(?m)^scripts/install-tools (.*)", output("make", "--dry-run", "-B", *target))
    return set(output("scripts/install-tools", "--list", *" ".join(groups).split()).split())


@pytest.fixture
def shell(tmp_path):
    """Runs a script on a throwaway machine, in a directory that has the set-up scripts."""
    shutil.copytree(REPOSITORY / "scripts", tmp_path / "scripts")
    machine = Machine("builder", 1, tmp_path)

    def shell(script, check=True):
        command = f"cd {tmp_path}; exec 2>&1\n{script}"
        outcome = machine.run("bash", "-c", command, env={"LC_ALL": "C"}, check=False, timeout=300)
        assert (outcome.returncode == 0) == check, outcome.stdout
        return outcome.stdout

    yield shell
    machine.close()


def test_each_target_installs_only_the_servers_that_it_runs():
    building = packages()
    assert {"libssl-dev", "libsodium-dev", "npm"} <= building
    assert not building & (SERVERS | {"chromium", "golang-go", "python3-venv", "systemd"})
    assert not any("testsuite" in package for package in building)
    assert packages("package") == building
    assert packages("lint") == building | {"python3-venv"}
    assert packages("demo") & (SERVERS | {"chromium"}) == {"nginx"}
    assert packages("example", "NAME=redis") & SERVERS == {"redis-server"}
    assert packages("eval") & (SERVERS | {"perl", "socat"}) == {"nginx", "perl", "socat"}
    assert packages("test") >= SERVERS | {"chromium", "perl", "socat"}


def test_installing_says_so_first_and_starts_and_enables_nothing(shell):
    shell(ARCHIVES + CHAT)
    shell("echo 'chat: chat-server dpkg' >scripts/packages")
    output = shell("scripts/install-tools chat")
    assert re.match(r"Installing with apt.*: chat-server\n", output)
    assert shell(SERVICES) == "inactive\n"
    shell("dpkg -s chat-server; test ! -e /usr/sbin/policy-rc.d")
    assert shell("scripts/install-tools chat") == ""

    # The control: apt alone starts and enables it. A service that the user has enabled then stays so.
    purge = "dpkg -P chat-server chat-common; rm -r /etc/rc?.d/???talk /var/lib/systemd/deb-systemd-helper-*"
    shell(f"{purge}; apt-get install -qq chat-common")
    enabled = shell(SERVICES)
    assert re.match(r"active\n.*S\d\dtalk.*wants/talk.service.*wants/talk.socket.*talkd", enabled, re.S)
    shell("scripts/install-tools chat; dpkg -s chat-server")
    assert shell(SERVICES) == enabled


def test_a_failed_install_enables_nothing_and_leaves_the_machines_own_policy(shell):
    shell(ARCHIVES + CHAT)
    permissive = "#!/bin/sh\nexit 0\n"
    shell(f"printf '{permissive}' | install /dev/stdin /usr/sbin/policy-rc.d")
    shell(". scripts/common.sh; install_packages chat-broken", check=False)
    shell("dpkg -s chat-common | grep 'ok installed'")
    assert shell(SERVICES) == "inactive\n"
    assert shell("cat /usr/sbin/policy-rc.d*") == permissive


def test_a_vendors_archive_is_not_taken_for_debians(shell):
    opening = ". scripts/common.sh; open_debian 13 deb-src /srv/work"
    vendor = "rm -rf /srv/*; package tool dpkg </dev/null; archive vendor Vendor; "
    shell(ARCHIVES + vendor)
    assert "None of apt's sources is a mirror of Debian" in shell(opening, check=False)

    shell(ARCHIVES + vendor + "archive partial Debian; archive whole Debian")
    # Nothing here is signed by Debian, so each of its mirrors is tried for Debian 13, and refused.
    tried = re.findall(r"Debian 13 at file:/srv/(\w+)", shell(opening, check=False))
    assert tried == ["partial", "whole"]


@pytest.mark.long
@pytest.mark.parametrize("release", ["bookworm", "trixie"])
def test_a_user_with_sudo_runs_the_demo_and_the_tests_on_a_bare_debian(release):
    """Everything is fetched and built afresh, so this takes an hour or more, and 15 GB."""
    # /tmp may be in memory, or mounted so that sudo cannot work.
    with tempfile.TemporaryDirectory(prefix="spin-bare-", dir="/var/tmp") as directory:
        (tree := Path(directory, "tree")).mkdir()
        copy = f"git -c safe.directory='*' ls-files -z | tar -c --null -T- | tar -xC {tree}"
        subprocess.run(["bash", "-o", "pipefail", "-c", copy], cwd=REPOSITORY, check=True, timeout=60)

        def run(*command):
            bare = ["timeout", "--signal=KILL", "3h", "lab/bare", release, f"{directory}/root", tree]
            outcome = subprocess.run([*bare, *command], cwd=REPOSITORY, capture_output=True, text=True)
            assert outcome.returncode == 0, outcome.stdout[-9000:] + outcome.stderr[-3000:]
            return outcome.stdout

        run("sudo", "chown", "-R", "user:", ".")
        facts = run(
            "sh", "-c", ". /etc/os-release; echo $VERSION_CODENAME $(id -un) $(which cc python3 nginx)"
        )
        assert facts == f"{release} user\n"
        assert "not found" in run("make", "demo")
        assert re.search(r"\d{4} passed", run("make", "test"))
