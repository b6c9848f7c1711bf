"""Debian's own units with the shipped drop-ins, on machines that boot systemd."""

import re
import ssl
from contextlib import suppress
from pathlib import Path

import pytest
from test_deploying import built_package, lab, package, shell, status  # noqa: F401

from lab import Key, Search, wait_until

pytestmark = pytest.mark.long

CERTIFICATE = "/etc/ssl/site.crt"
KEY = "/etc/ssl/site.crt.key"  # Where HAProxy looks for it.

# Each unit's file, and what to add to it.
SITES = {
    "nginx": (
        "/etc/nginx/sites-enabled/site",
        f"server {{ listen 443 ssl; ssl_certificate {CERTIFICATE}; ssl_certificate_key {KEY}; return 200; }}",
    ),
    "apache2": (
        "/etc/apache2/sites-enabled/site.conf",
        f"<VirtualHost *:443>\nSSLEngine on\nSSLCertificateFile {CERTIFICATE}\n"
        f"SSLCertificateKeyFile {KEY}\n</VirtualHost>",
    ),
    "haproxy": ("/etc/haproxy/haproxy.cfg", f"frontend site\n  bind :443 ssl crt {CERTIFICATE}"),
    "redis-server": (
        "/etc/redis/redis.conf",
        f"tls-port 6380\ntls-auth-clients no\ntls-cert-file {CERTIFICATE}\ntls-key-file {KEY}",
    ),
    "caddy": ("/etc/caddy/Caddyfile", f":443 {{\ntls {CERTIFICATE} {KEY}\nrespond ok\n}}"),
}
# Go signs only by calls.
CASES = [(unit, "call") for unit in SITES] + [(unit, "process") for unit in SITES if unit != "caddy"]
HARDENING = re.compile(
    r"(?m)^(?:Private|Protect|Restrict|NoNew|NoExec|Lock|Capability|User=|ReadWrite|Bind).*"
)


def deploy_site(lab, package, unit, visits):  # noqa: F811
    """Returns the key, and a check that a handshake is signed with it."""
    key = Key(lab.customer, "P-256")
    lab.customer.file(KEY).write_text(key.pem())
    lab.cdn.file(CERTIFICATE).write_text(key.certificate)
    for machine in lab.hosts:
        shell(lab, machine, f"dpkg -i {package}")
    home = shell(lab, lab.cdn, "spry init cdn").strip()
    owner = shell(lab, lab.customer, f"spry init customer --home cdn --address 192.0.2.2:7401 --sign {KEY}")
    shell(lab, lab.cdn, f"{owner.strip()} --yes --user redis --user caddy")
    shell(lab, lab.customer, f"{home} --yes")
    for machine in reversed(lab.hosts):
        entry = machine.file("/etc/spry/domains/customer.yaml")
        entry.write_text(entry.read_text().replace("[sign]", f"[sign], visits: {visits}"))
        shell(lab, machine, "systemctl start spry")
    wait_until(lambda: status(lab, lab.cdn)["peers"][0]["up"], "the link")

    file, text = SITES[unit]
    with lab.cdn.file(file).open("a") as configuration:
        print(f"\n{text}", file=configuration)
    before = HARDENING.findall(shell(lab, lab.cdn, f"systemctl show {unit}"))
    script = f"""a2enmod -q ssl; touch /dev/log; mkdir /run/haproxy
                 mkdir -p /etc/systemd/system/{unit}.service.d
                 ln -s /usr/share/spin-spry/{unit}.conf /etc/systemd/system/{unit}.service.d/spin.conf
                 systemctl daemon-reload
                 timeout 20 systemctl start {unit} || {{ journalctl -n 40 -o cat; exit 1; }}"""
    shell(lab, lab.cdn, script)
    assert HARDENING.findall(shell(lab, lab.cdn, f"systemctl show {unit}")) == before != []

    def shakes_hands():
        context = ssl.create_default_context(cadata=key.certificate)
        with suppress(ssl.SSLError, ConnectionError):
            connection = lab.cdn.connect(6380 if unit == "redis-server" else 443)
            connection.settimeout(15)
            context.wrap_socket(connection, server_hostname="localhost").close()
            return True
        return False

    try:
        wait_until(shakes_hands, "a handshake", 15)
    finally:
        print(shell(lab, lab.cdn, "journalctl -n 20 -o cat"))
    return key, shakes_hands


@pytest.mark.parametrize(("unit", "visits"), CASES)
def test_a_unit_serves_a_key_that_it_never_has(lab, package, unit, visits):  # noqa: F811
    key, shakes_hands = deploy_site(lab, package, unit, visits)
    search = Search(key.secret_numbers())
    holders = lab.customer.executors() if visits == "call" else lab.customer.twins()
    servers = [pid for pid in lab.cdn.pids() if f"{unit}.service" in Path(f"/proc/{pid}/cgroup").read_text()]
    assert search.in_memory(holders) and servers and not search.in_memory(servers)
    if unit != "redis-server":  # It has no reload.
        shell(lab, lab.cdn, f"systemctl reload {unit}")
        wait_until(shakes_hands, "a handshake after the reload", 15)
    shell(lab, lab.cdn, f"systemctl stop {unit}")
    assert shell(lab, lab.cdn, f"systemctl show -P Result {unit}") == "success\n"


@pytest.mark.parametrize("visits", ["call", "process"])
def test_upgrading_nginx_executes_the_running_server_again(lab, package, visits):  # noqa: F811
    _, shakes_hands = deploy_site(lab, package, "nginx", visits)

    def show(field):
        return shell(lab, lab.cdn, f"systemctl show -P {field} nginx").strip()

    master, started = show("MainPID"), show("InvocationID")
    # As dpkg does.
    replace = "cp -a /usr/sbin/nginx /usr/sbin/nginx.new; mv /usr/sbin/nginx.new /usr/sbin/nginx"
    shell(lab, lab.cdn, f"{replace}; dpkg-reconfigure nginx")
    wait_until(lambda: show("MainPID") != master, "the new master")
    assert show("InvocationID") == started and show("ActiveState") == "active"
    assert shell(lab, lab.cdn, f"readlink /proc/{show('MainPID')}/exe").strip().endswith("/spin")
    assert shakes_hands()
