"""The prototype's use cases, made from the examples, and the layers of Spin that each can run with."""

import base64
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from eval.servers import Server, client
from lab import Deployment, Key, Lab, Site, nginx, policy, tickets, webdav
from lab.hosts import Word
from lab.rules import BOTH_SIDES, RULES
from lab.scripts import PRIVATE_SCRIPT, SCRIPT

LAYERS = ["native", "always tracked", "on demand", "one domain", "two domains", "CRIU on every visit"]
NATIVE, ALWAYS_TRACKED, ON_DEMAND, ONE_DOMAIN, TWO_DOMAINS, CRIU = LAYERS
LOGIN = "bob:a-password"
# Every case answers over HTTPS. This is for those whose example does not.
TLS = """listen 80; listen 443 ssl; ssl_protocols TLSv1.3; ssl_certificate tls.crt;
         ssl_certificate_key /run/cdn/tls.key;"""
# In those cases the key is no part of what is measured, and a process that moves may show it.
EXPOSED_KEY = "  - { path: /run/cdn/tls.key, owner: cdn, expose_private_keys: true }\n"


@dataclass
class Case:
    policy: str
    configuration: str
    options: Sequence[Word] = ()  # For the client.
    key_owner: str = "cdn"


def _with_tls(configuration: str) -> str:
    return re.sub(r"listen [\d.:]*80;", TLS, configuration)


_BOTH_POLICY, _BOTH = ((BOTH_SIDES / name).read_text() for name in ("policy.yaml", "nginx.conf"))
_QUOTE = ["-g", "/quote?item=teapot"]
CASES = {
    "tls-key": Case(nginx.POLICY, nginx.CONFIGURATION, key_owner="customer"),
    "ticket-key": Case(tickets.POLICY, tickets.CONFIGURATION, ["-r"]),
    "njs-script": Case(
        (PRIVATE_SCRIPT / "policy.yaml").read_text() + EXPOSED_KEY,
        _with_tls((PRIVATE_SCRIPT / "nginx.conf").read_text()),
        _QUOTE,
    ),
    "auth-webdav": Case(
        webdav.POLICY + EXPOSED_KEY,
        _with_tls((webdav.EXAMPLE / "nginx.conf").read_text()),
        ["-g", "/file", "-H", f"Authorization: Basic {base64.b64encode(LOGIN.encode()).decode()}"],
    ),
    "waf/tls-key": Case(_BOTH_POLICY, re.sub(r"(?m)^.*(js_|\$quote).*\n", "", _BOTH), key_owner="customer"),
    "waf/njs-script": Case(_BOTH_POLICY + EXPOSED_KEY, _BOTH, _QUOTE),
}


def serve(
    labs: ExitStack, case: Case, layer: str, trace: bool = False, before: Sequence[Word] = ()
) -> Server:
    """Starts nginx. Unless there are two domains, the customer's files are on the CDN's host."""
    lab = labs.enter_context(Lab())
    holder = lab.customer if layer in (TWO_DOMAINS, CRIU) else lab.cdn
    files = holder.file(lab.customer.private)
    (files / "dav").mkdir(parents=True)
    (files / "dav/file").write_text(nginx.PAGE)
    (files / "shop.js").write_text(SCRIPT)
    (files / "ticket.key").write_bytes(bytes(range(80)))
    user, password = LOGIN.split(":")
    (files / "passwords").write_text(f"{user}:{holder.run('openssl', 'passwd', '-apr1', password).stdout}")
    lab.cdn.file(lab.cdn.private / "rules.conf").write_text(RULES)
    key = Key(holder if case.key_owner == "customer" else lab.cdn, "RSA-2048", f"../{case.key_owner}/tls.key")

    under = [*before]
    if layer != NATIVE:
        deployment = Deployment(lab, _policy(lab, case, layer))
        deployment.serve()
        under += deployment.spin(*(["--track", "always"] if layer == ALWAYS_TRACKED else []), trace=trace)
    site = Site(lab, lab.cdn, key, under, configuration=case.configuration)
    site.process.wait_until(
        lambda: not lab.cdn.run(client(), *case.options, nginx.HTTPS, check=False).returncode,
        "a first response",
        timeout=300,  # A process may be large.
    )
    return Server(lab, site, case.options)


def _policy(lab: Lab, case: Case, layer: str) -> str:
    if layer in (ALWAYS_TRACKED, ON_DEMAND):
        return policy(lab, "")
    if layer == ONE_DOMAIN:
        return re.sub(r" *access: forward.*\n", "", case.policy.replace("owner: customer", "owner: cdn"))
    if layer == CRIU:
        return case.policy.replace('key: "$customer"', 'key: "$customer", twins: { idle: 0s }')
    return case.policy
