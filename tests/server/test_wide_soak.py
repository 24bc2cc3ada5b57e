"""Sessions, priorities, stops, pauses, weight updates, pages, chunks and graphs, drawn together."""

import pytest

from support import HAS_V1, fleet, wide_soak

SEEDS = range(len(fleet.WORKERS) + len(fleet.OTHERS))  # one for each


def soak(models, folder, seed, setup):
    counts = wide_soak.soak_setup(models, folder, seed, setup=setup)
    for event in ("switches", "accepted", "retractions", "stops", "turns", "pauses", "updates"):
        assert counts[event] > 0, f"the soak had no {event}"
    assert (counts["graph_steps"] > 0) == setup.graphs
    assert (counts["looked_up"] > 0) == bool(fleet.with_lookup(setup.worker))
    return counts


@pytest.mark.parametrize("worker", ["overlap", *fleet.in_full_only("chain")])
def test_with_everything_at_once(tiny, tmp_path, worker):
    counts = soak(tiny, tmp_path, 0, wide_soak.Setup.with_everything(worker))
    assert (counts["mixed_batches"] > 0) != HAS_V1  # which turn mixed chunks off to speculate


@pytest.mark.full
@pytest.mark.parametrize("seed", SEEDS)
def test_every_answer_is_transformers(tiny, tmp_path, seed):
    soak(tiny, tmp_path, seed, wide_soak.Setup.draw(seed))
