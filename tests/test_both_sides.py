"""One nginx has the CDN's ModSecurity rules, and the customer's key and script. Neither sees the other's."""

import struct

import pytest

from lab import Key, Search
from lab.deployment import CAPTURE
from lab.rules import ATTACKS, BOTH_SIDES, RULES, annotations, signatures
from lab.scripts import COUPON, PAGE, SCRIPT, Shop, give, has_old_njs, held_by, names, script_secrets

POLICY = (BOTH_SIDES / "policy.yaml").read_text()
CONFIGURATION = (BOTH_SIDES / "nginx.conf").read_text()
ONE_TRIP = ["customer", "cdn"]
TEAPOT = (200, "One teapot is 2974 cents.\n")


@pytest.fixture
def key(lab):
    return Key(lab.customer, "P-256")


@pytest.fixture
def serve(lab, deploy, key):
    """Starts nginx under Spin on the CDN, and gives it with its trace."""

    def serve(rules=RULES):
        give(lab.cdn, "rules.conf", rules)
        give(lab.customer, "shop.js", SCRIPT)
        deployment = deploy(POLICY, capture=True)
        return Shop(lab, lab.cdn, CONFIGURATION, deployment.spin(), key), deployment.trace

    return serve


def test_each_secret_of_the_customers_costs_one_trip_and_stays_with_its_owner(lab, serve, key):
    shop, trace = serve()
    shop.ready()
    script = 1 if has_old_njs() else 2
    requests = [
        ("http", "/", (200, PAGE), 0),
        ("https", "/", (200, PAGE), 1),
        ("http", "/quote?item=teapot", TEAPOT, script),
        ("https", "/quote?item=teapot", TEAPOT, 1 + script),
    ]
    for scheme, target, response, trips in requests * 3:
        with trace.recording() as moves:
            assert shop.get(target, scheme=scheme) == response and shop.get("/") == (200, PAGE)
        assert [move.destination for move in moves] == ONE_TRIP * trips

    assert all(host.file(CAPTURE) in host.own_files() for host in lab.hosts)
    customers, cdns = script_secrets() | key.secret_numbers(), signatures() | annotations()
    search = Search(customers | cdns)
    at_cdn, at_customer = (names(held_by(lab, host, search)) for host in lab.hosts)
    assert at_cdn.isdisjoint(customers) and at_customer.isdisjoint(cdns)
    assert names(search.in_memory(lab.customer.twins())) >= {COUPON, "the number 1.6180339", "priv"}
    assert names(search.in_memory([shop.process.pid])) >= {"wombat-7c41e9a2d85f", "X-Potoroo-Build", "regex"}

    # An attack is denied at home, before the script can run.
    for status, attack in ATTACKS:
        for scheme, trips in [("http", 0), ("https", 1)]:
            with trace.recording() as moves:
                assert shop.get(*attack, scheme=scheme)[0] == status
            assert [move.destination for move in moves] == ONE_TRIP * trips
    assert shop.get("/quote?item=teapot", scheme="https") == TEAPOT

    assert names(search.in_files([lab.cdn.file("/run/cdn/requests.log")])) >= set(annotations())
    assert names(held_by(lab, lab.customer, search)).isdisjoint(annotations())
    assert [event["call"] for event in trace.events() if event["event"] == "refuse"] == [
        "pcre2_jit_compile_8"
    ]


@pytest.mark.parametrize("is_secret", [True, False], ids=["secret", "control"])
def test_a_tree_of_phrases_does_not_reach_the_customer(lab, deploy, key, is_secret):
    """It is built by branching. In the control no rule is secret, so the heap travels."""
    phrase = "bilby-4f7q"
    give(lab.cdn, "phrases", f"{phrase}\n")
    give(lab.cdn, "open.conf", 'SecRule ARGS "@pmFromFile /run/cdn/phrases" "id:1,phase:1,deny"\n')
    give(lab.cdn, "rules.conf", RULES + 'SecRule ARGS "@pm dunnart bettong" "id:2,phase:1,deny"\n')
    directive = "modsecurity_rules_file /run/cdn/"
    configuration = CONFIGURATION.replace(directive, f"{directive}open.conf; {directive}")
    give(lab.customer, "shop.js", SCRIPT)
    policy = POLICY + "  - { path: /run/cdn/phrases, owner: cdn, secret: rules }\n"
    spin = deploy(policy if is_secret else policy.replace(", secret: rules", ""), capture=True).spin()
    shop = Shop(lab, lab.cdn, configuration, spin, key).ready()
    assert shop.get("/", scheme="https") == (200, PAGE)

    # Each node of the tree starts with its letter, and has its depth at offset 32.
    nodes = [struct.pack("<q24xi", ord(letter), depth) for depth, letter in enumerate(phrase)][1:-1]
    received = lab.customer.file(CAPTURE).read_bytes()
    assert {node in received for node in nodes} == {not is_secret}
    assert [shop.get(f"/?word={word}")[0] for word in (phrase, "BETTONG", "bilby")] == [403, 403, 200]
