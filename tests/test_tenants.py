"""One CDN serves three tenants, each of which has only its own key and its own part of the policy."""

import pytest

from lab import Lab, Search
from lab.deployment import SPIN
from lab.tenants import NAMES, POLICY, Cookie, Tenants


@pytest.fixture
def lab():
    with Lab("cdn", *NAMES) as lab:
        yield lab


def visit_each(tenants):
    """Fetches every site while the first holds a cookie, and returns that cookie."""
    cookie = Cookie()
    with tenants.request_in_flight(NAMES[0], cookie):
        for name in reversed(NAMES):
            with tenants.deployment.trace.recording() as moves:
                assert tenants.fetch(name) == f"Welcome to the {name}.\n"
            assert [move.destination for move in moves] == [name, "cdn"]
    return cookie


def test_tenants_who_share_an_nginx_keep_their_keys_but_not_their_cookies(lab):
    tenants = Tenants(lab, exclusive=False)
    assert len(tenants.start()) == 1
    assert tenants.holders(visit_each(tenants)) == ["cdn", *NAMES]
    assert "see each other's traffic" in lab.cdn.run(SPIN, "check", POLICY).stdout

    search = Search({name: key.secret_numbers()["priv"] for name, key in tenants.keys.items()})
    for host in lab.hosts:
        own = {host.name} - {"cdn"}
        for found in (search.in_memory(host.pids()), search.in_files(host.own_files())):
            assert {line.split()[0] for line in found} == own
    for host in lab.hosts[1:]:
        known = host.run(SPIN, "check", POLICY).stdout
        assert [name for name in NAMES if name in known] == [host.name]


def test_a_cookie_never_reaches_another_exclusive_tenant(lab):
    tenants = Tenants(lab, exclusive=True)
    together = tenants.nginx(NAMES[:2])
    assert together.wait() == 125 and "`exclusive: false`" in together.output()
    assert NAMES[1] not in {move.destination for move in tenants.deployment.trace.moves()}

    tenants.start()
    assert tenants.holders(visit_each(tenants)) == ["cdn", NAMES[0]]
    assert "see each other's traffic" not in lab.cdn.run(SPIN, "check", POLICY).stdout
