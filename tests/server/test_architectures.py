"""Other kinds of target and draft, against a plain server of the same model."""

import pytest

from support import architectures, fleet
from support.runs import assert_switched_cleanly, prompts, run, wave

WAVE = wave(prompts(5), long=40)


@pytest.mark.parametrize(
    ("name", "upkeep"),
    [
        pytest.param("experts", "fill", marks=pytest.mark.full),
        ("sliding_window", "catch-up"),
        pytest.param("grouped_attention_with_a_useful_mtp", "fill", marks=pytest.mark.full),
        pytest.param("eagle_for_qwen", "fill", marks=pytest.mark.full),
    ],
)
@pytest.mark.parametrize("worker", fleet.EACH_CLASS)
def test_switching(tmp_path, name, upkeep, worker):
    target, draft, algorithm = getattr(architectures, name)(tmp_path)
    models = fleet.Models(target, draft, "--disable-hybrid-swa-memory")  # the CPU has one pool
    with models.start() as plain:
        expected = run(plain, WAVE).tokens
    assert len(set(expected[0])) > 3
    with models.start(worker, "--speculative-algorithm", algorithm) as server:
        status = server.status()
        assert status["draft_upkeep"] == upkeep, status["draft_upkeep_reason"]
        switched = assert_switched_cleanly(server, WAVE, expected)
    if "mtp" in name:  # the other drafts know nothing of their targets
        assert switched.accepted > 0
