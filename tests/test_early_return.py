"""A twin learns to go home when a released call returns, if it is never needed after that."""

import pytest
from guest import HOME, PEER, Trial, build

ROUNDS, PROOF = 20, 8


@pytest.mark.parametrize(
    ("scenario", "bits", "creator", "early"),
    [("once", b"1", False, ROUNDS - PROOF), ("twice", b"10", False, ROUNDS - PROOF), ("once", b"1", True, 0)],
)
def test_leaving_early_adds_no_visit_and_spares_creator_rules(tmp_path, scenario, bits, creator, early):
    trial = Trial(tmp_path)
    trial.file("mine.yaml", b"version: 1\nwhy: A bit.\nfunctions: {symbol: lowest_bit, release: i32(return)}")
    secret = trial.secret("s", PEER, b"12" * 16, release="./mine.yaml")
    if creator:
        trial.rule(path=tmp_path / "spool/*", owner="creator", write=True)
    outcome = trial.spin("on-demand", build("early_return"), scenario, secret)
    assert (outcome.status, outcome.stdout) == (0, bits * ROUNDS)
    causes = [move["cause"] for move in outcome.events("migrate") if move["to"] == HOME]
    assert causes[-ROUNDS:] == ["write"] * (ROUNDS - early) + ["work done"] * early
