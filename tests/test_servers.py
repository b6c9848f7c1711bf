"""Debian's other TLS servers, as examples/ sets them up, with a key that only the customer's host has."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from lab import Example, Key, Search, wait_until
from lab.nginx import POLICY

CLIENTS, REQUESTS = 4, 24


@pytest.mark.parametrize("kind", ["RSA-2048", "P-256"])
@pytest.mark.parametrize("name", Example.NAMES)
@pytest.mark.sampled
def test_a_server_is_keyless(lab, deploy, name, kind):
    key, deployment = Key(lab.customer, kind), deploy(POLICY, capture=True)
    assert not lab.cdn.file(key.path).exists()
    example = Example(lab, lab.cdn, name, key, deployment.spin()).ready()
    with ThreadPoolExecutor(CLIENTS) as clients:
        answers = list(clients.map(lambda _: example.ask(), range(REQUESTS)))
    assert answers == [example.answer] * REQUESTS
    assert "spin: " not in example.process.output()
    assert sum(event["event"] == "release" for event in deployment.trace.events()) == 1 + REQUESTS

    search = Search(key.secret_numbers())
    assert search.in_memory(lab.customer.twins())
    assert not search.in_memory(lab.cdn.pids())
    assert not search.in_files(lab.cdn.own_files() + lab.shared_files())

    example.process.stop()
    wait_until(lambda: not lab.customer.twins(), "the twins to go")
