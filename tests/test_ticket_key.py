"""nginx issues and resumes session tickets with a key that exists only on the customer's host."""

import base64
import hmac

import pytest

from lab import Key, LabError, Search, Site
from lab.deployment import CAPTURE
from lab.nginx import PAGE, STOCK
from lab.tickets import CONFIGURATION, POLICY, handshake, serve, ticket_key

TRIP = ["customer", "cdn"]
TRIPS = {"1.2": 1, "1.3": 2}


def found_on_cdn(lab, secret):
    """Its files include every message that its Spry received, decrypted."""
    search = Search({"secret": secret})
    assert lab.cdn.file(CAPTURE) in lab.cdn.own_files()
    return search.in_memory(lab.cdn.pids()) | search.in_files(lab.cdn.own_files() + lab.shared_files())


def assert_only_the_customer_has(lab, key):
    assert Search({"key": key[16:]}).in_memory(lab.customer.twins())
    assert found_on_cdn(lab, key[:16]), "the key's name is public"
    assert not found_on_cdn(lab, key[16:])


@pytest.mark.parametrize("size", [48, 80])
def test_each_ticket_made_or_opened_is_one_trip(lab, deploy, size):
    key, deployment = ticket_key(lab.customer, size), deploy(POLICY, capture=True)
    site = serve(lab, deployment.spin())
    session = lab.directory / "session"
    for version, trips in TRIPS.items():
        for option, outcome in [("-sess_out", "New"), ("-sess_in", "Reused")] * 3:
            with deployment.trace.recording() as moves:
                assert handshake(site, version, option, session) == outcome
            assert [move.destination for move in moves] == TRIP * trips, (version, outcome)
    with deployment.trace.recording() as moves:
        assert handshake(site, "1.2", "-no_ticket") == "New"
        assert site.curl(scheme="http").stdout == PAGE
    assert moves == []
    assert "spin: " not in site.process.output()
    assert_only_the_customer_has(lab, key)


def test_workers_resume_a_native_servers_tickets_after_a_change_of_key(lab, deploy):
    old, new = ticket_key(lab.customer), ticket_key(lab.customer, name="ticket-new.key")
    tls = Key(lab.cdn, "P-256")  # A session is tied to its certificate.
    lab.customer.file(tls.path).parent.mkdir()
    lab.customer.file(tls.path).write_text(tls.pem())
    native = Site(lab, lab.customer, tls, configuration=CONFIGURATION).ready()

    both = "/run/customer/ticket-new.key; ssl_session_ticket_key /run/customer/ticket.key"
    settings = {**STOCK, "ssl_session_cache": "none", "ssl_session_ticket_key": both}
    site = Site(lab, lab.cdn, tls, deploy(POLICY, capture=True).spin(), settings, CONFIGURATION).ready()
    session = lab.directory / "session"
    for version in TRIPS:
        assert handshake(native, version, "-sess_out", session) == "New"
        assert handshake(site, version, "-sess_in", session) == "Reused"
    assert_only_the_customer_has(lab, old + new[16:])


def test_an_altered_ticket_is_ignored_and_the_cdn_does_not_learn_its_mac(lab, deploy):
    key = ticket_key(lab.customer)
    site = serve(lab, deploy(POLICY, capture=True).spin())
    session = lab.directory / "session"
    handshake(site, "1.2", "-sess_out", session)
    begin, *lines, end = session.read_text().splitlines()
    der = bytearray(base64.b64decode("".join(lines)))
    start = der.index(key[:16])
    signed = slice(start, start + der[start - 1] - 32)  # The ticket is shorter than 256 bytes.
    genuine = hmac.digest(key[16:48], der[signed], "sha256")
    assert genuine in der and Search({"MAC": genuine}).in_files([lab.cdn.file(CAPTURE)])

    der[start + 40] ^= 1
    session.write_text(f"{begin}\n{base64.encodebytes(der).decode()}{end}\n")
    assert handshake(site, "1.2", "-sess_in", session) == "New"
    assert not found_on_cdn(lab, hmac.digest(key[16:48], der[signed], "sha256"))


def test_without_the_release_no_ticket_is_sent(lab, deploy):
    key = ticket_key(lab.customer)
    site = serve(lab, deploy(POLICY.replace("openssl/tickets, ", ""), capture=True).spin())
    with pytest.raises(LabError, match=r'spin: .*"ticket-key"'):
        handshake(site, "1.2")
    assert Search({"key": key[16:]}).in_files(lab.customer.own_files())
    assert not found_on_cdn(lab, key[16:])
