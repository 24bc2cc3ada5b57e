"""What the CPU back end must get right before a test on it can say anything about the switch."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from specdial.operating.client import greedy
from specdial.tools.server import CPU_ENVIRONMENT, CPU_FLAGS, Server
from support import HAS_V1, architectures, fleet, since
from support.runs import RETRACTIONS, THRESHOLD, Request, prompts, run


@pytest.mark.parametrize(
    "worker",
    ["overlap", "plain-overlap"],
)
@pytest.mark.full
def test_experts_are_routed_afresh_in_each_replay(tmp_path, worker):
    """A tiny DeepSeek-V3 with pages, mixed chunks and retraction, against eager decoding."""
    models = fleet.Models(*architectures.latent_attention_with_mtp(tmp_path)[:2])
    requests = [
        Request(prompt, 24 - 2 * index, at=2 * index)
        for index, prompt in enumerate(prompts(8, shortest=20, longest=70))
    ]
    with models.start() as eager:
        expected = run(eager, requests).tokens
    flags = ["--page-size", 16, "--chunked-prefill-size", 32, "--enable-mixed-chunk"]
    flags += [fleet.LARGEST_GRAPH, 4, "--context-length", 128]
    settings = [None]
    if worker in fleet.WORKERS:
        flags += ["--speculative-algorithm", "EAGLE", "--speculative-max-batch-size", 4]
        settings = [0, THRESHOLD, 4]
    options = {"environment": fleet.GRAPHS, "condition": "frequent_retraction"}
    with models.start(worker, *flags, **options) as server:
        for setting in settings:
            result = run(server, requests, setting)
            assert result.tokens == expected, setting
            assert any(step["graph"] for step in result.steps)
            assert result.total(RETRACTIONS) > 0
        if not HAS_V1 or worker not in fleet.WORKERS:  # older releases never mix under speculation
            assert server.probe("count_mixed_batches") > 0


@pytest.mark.skipif(not since("1.0.1"), reason="elsewhere only deterministic inference has seeds")
def test_a_seed_fixes_a_plain_servers_answer(tiny):
    (prompt,) = prompts(1)
    first, same, other = (
        Request(prompt, 12, sampling={"temperature": 3.0, "sampling_seed": seed})
        for seed in (3, 3, 4)
    )
    server = tiny.shared()
    (alone,) = run(server, [first]).tokens
    different, repeated = run(server, [other, same]).tokens
    assert alone == repeated != different


@pytest.mark.full
def test_two_replicas_switch_apart(tiny):
    """Its processes are spawned, as an operator's are."""
    flags, variables = tiny.flags("overlap")
    requests = [Request(prompt, 60) for prompt in prompts(THRESHOLD + 2)]
    with Server([*flags, *CPU_FLAGS, "--dp-size", 2], {**CPU_ENVIRONMENT, **variables}) as server:
        server.wait()

        def answer(replica, request):
            """One to a call, since 0.5.9 sends a batch of token ids to every replica."""
            body = {"input_ids": request.prompt, "sampling_params": greedy(request.tokens)}
            return server.call("/generate", {**body, fleet.RANK_KEY: replica})["output_ids"]

        for replica, share in enumerate([requests[:1], requests]):
            with ThreadPoolExecutor(len(share)) as pool:
                answers = list(pool.map(answer, [replica] * len(share), share))
            assert answers == tiny.greedy(share)
        idle, busy = (status["plain_steps"] for status in server.statuses())
    assert idle == 0 < busy
