"""Whatever a program does to its memory, and wherever, it sees what it would natively."""

import random

import pytest
from guest import HOME, PEER, THIRD, Trial, build


@pytest.mark.parametrize("seed", [*range(9), 10, 12, 24])
@pytest.mark.sampled
def test_memory_survives_random_changes_in_three_domains(tmp_path, seed):
    trial, generator = Trial(tmp_path), random.Random(seed)
    secrets = [trial.secret(f"{owner}s", owner, generator.randbytes(32)) for owner in (HOME, PEER, THIRD)]
    command = [build("churn"), "churn", *secrets, seed]
    native, outcome = trial.native(*command), trial.spin("on-demand", *command)
    assert native.status == 0
    assert outcome.behaviour == native.behaviour
    assert min(outcome.visits(PEER), outcome.visits(THIRD)) > 20
