"""A short soak on each worker, and the faults that it must catch."""

import pytest

from specdial.operating.client import RequestError
from support import HAS_V1, fleet, since, soak
from support.runs import Flip, Request, prompts, run

LATER = [name for name in (*fleet.BLOCKS, "lookup") if name in fleet.OTHERS]


def short_soak(models, server):
    switches = sum(
        soak.one_round(models, server, seed, flush=False).counters["switches"] for seed in range(3)
    )
    soak.assert_nothing_is_held(server)
    return switches


@pytest.mark.parametrize("worker", fleet.in_full_only(*fleet.MAIN, *LATER))
def test_soak(tiny, worker):
    # The others admit too carefully for this pool to overflow.
    overflows = HAS_V1 or (since("1.0.1") and "overlap" in worker)
    forced = None if overflows else "forced_retraction"
    lookup, setting = fleet.with_lookup(worker), fleet.setting(wide=worker == "overlap")
    with tiny.start(worker, *soak.TIGHT, *lookup, threshold=setting, condition=forced) as server:
        assert short_soak(tiny, server) > 100
        assert (server.status()["lookup_accepted_tokens"] > 0) == bool(lookup)
        # Each is admitted while the others are still short, and together they overflow the pool.
        growing = [Request(prompt, 90, at=2 * index) for index, prompt in enumerate(prompts(4))]
        assert run(server, growing, Flip(0.7)).tokens == tiny.greedy(growing)
        soak.assert_nothing_is_held(server)
        assert "#retracted_reqs" in server.log


def test_switching_leaves_no_objects_behind(server):
    def blocks():
        assert run(server, [Request(prompts(1)[0], 200)], Flip(1.0)).counters["switches"] > 100
        server.flush_cache()
        server.probe("reset")
        return server.probe("memory")["blocks"]

    # The first rounds still grow as they warm up. A leak would go on, with every switch.
    *_, before, after = [blocks() for _ in range(6)]
    assert after - before < 100


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "symptom"),
    [("length_off_by_one", "tokens differ"), ("slot_not_freed", "leak")],
)
def test_the_soak_fails_on_a_broken_switch(tiny, fault, symptom):
    failures = (AssertionError, RequestError, OSError, EOFError)
    with tiny.start("chain", fleet.SKIP_SELF_CHECK, fault=fault) as server:
        server.timeout = 30
        with pytest.raises(failures) as failure:
            short_soak(tiny, server)
        assert symptom in str(failure.value) + server.log  # SGLang may notice a leak first
