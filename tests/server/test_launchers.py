"""Our flags reach a server whose ServerArgs another program makes. None of those is run here."""

import pytest

from support import fleet
from support.runs import assert_switched_cleanly, prompts, wave

WAVE = wave(prompts(5), long=30)


@pytest.mark.parametrize(
    "way",
    ["inside_a_parser_with_prefixes", *fleet.in_full_only("inside_a_parser", "from_keywords")],
)
def test_the_switch_runs(tiny, way):
    with tiny.start("overlap", condition=way) as server:
        assert server.status()["threshold"] == 2
        assert_switched_cleanly(server, WAVE, tiny.greedy(WAVE))
