"""A forked child's twin is a fork of its parent's, wherever that gives the same result as planting one."""

import os
import signal

import pytest
from guest import PEER, Trial, build, scenarios
from test_outages import serves, workers

from lab import Key, Site, wait_until
from lab.hosts import status
from lab.nginx import POLICY, STOCK


def plantings(outcome):
    return sum(move["first"] for move in outcome.events("migrate"))


@pytest.mark.parametrize("scenario", scenarios("forked"))
def test_a_child_computes_what_it_does_natively(tmp_path, scenario):
    trial = Trial(tmp_path)
    files = trial.secret("data", PEER, bytes(range(40, 72))), trial.file("table", bytes(range(255, -1, -1)))
    native = trial.native(build("forked"), scenario, *files)
    outcome = trial.spin("on-demand", build("forked"), scenario, *files)
    assert native.status == 0 and native.stdout
    assert outcome.behaviour == native.behaviour
    assert plantings(outcome) == 1 + scenario.startswith("replants")


def test_a_daemons_workers_fork_the_twin_of_a_process_that_has_gone(lab, deploy):
    key, deployment = Key(lab.customer, "P-256"), deploy(POLICY)
    site = Site(lab, lab.cdn, key, deployment.spin(), {**STOCK, "daemon": "on"})
    assert site.process.wait() == 0
    (first,) = lab.customer.twins()
    # An idle twin is stopped, and must fork all the same.
    wait_until(lambda: status(first, "State")[0] == "T", "the twin to be stopped")
    assert serves(site.ready())
    assert sum(move.first for move in deployment.trace.moves()) == 1
    (second,) = set(lab.customer.twins()) - {first}
    for field in ("Uid", "Seccomp", "CapPrm", "NoNewPrivs", "TracerPid"):
        assert status(second, field) == status(first, field)


def test_a_worker_plants_a_twin_if_its_parents_has_died(lab, deploy):
    key, deployment = Key(lab.customer, "P-256"), deploy(POLICY)
    site = Site(lab, lab.cdn, key, deployment.spin(), {**STOCK, "worker_processes": 1}).ready()
    os.kill(*lab.customer.twins(), signal.SIGKILL)
    assert serves(site) and len(workers(site)) == 1
    assert sum(move.first for move in deployment.trace.moves()) == 2
    assert "spin: " not in site.process.output()
