"""Servers that work together, all on loopback: two nodes of one model, and a PD pair."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from specdial.operating.client import RequestError
from specdial.tools.gpucheck import tiny_block
from specdial.tools.server import free_port
from specdial.wrapping import wrap
from support import HAS_V1, architectures, fleet, layered, lookups, since, soak
from support.forked import ForkedServer
from support.runs import (
    ALWAYS,
    THRESHOLD,
    Flip,
    Request,
    assert_switched_cleanly,
    draft_kv_gap,
    prompts,
    run,
    wave,
)

pytestmark = pytest.mark.full


@contextlib.contextmanager
def together(models, worker, flags_of_each, environment=None, condition=None):
    """Starts all before it waits for any, since they may wait for each other."""
    flags, variables = models.flags(worker)
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(
                ForkedServer(
                    [*flags, *own], {**variables, **(environment or {})}, condition=condition
                )
            )
            for own in flags_of_each
        ]
        for server in servers:
            server.wait(timeout=300)
            server.assert_on_loopback()
        try:
            yield servers
        except RequestError as error:  # the one that answers may only have lost its peer
            for server in servers:
                error.add_note(f"The log of {server.url} ends:\n{server.log[-2500:]}")
            raise


@pytest.mark.parametrize("worker", ["chain", "overlap"])
def test_two_nodes(tiny, tmp_path, worker):
    shared = ["--tp-size", 2, "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_port()}"]
    # torch's TCP rendezvous would listen on every interface.
    meeting = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tmp_path}/rendezvous"}
    flags = [[*shared, "--node-rank", rank] for rank in (0, 1)]
    with together(tiny, worker, flags, meeting) as (head, follower):
        (head.folder / "probe-1").symlink_to(follower.folder / "probe-1")
        requests = wave(prompts(5))
        assert_switched_cleanly(head, requests, tiny.greedy(requests))
        for setting in (THRESHOLD, "auto"):  # a live change, which only the first node is sent
            assert run(head, requests, setting).tokens == tiny.greedy(requests)
            first, second = ([s["depth"] for s in steps] for steps, _ in head.probe_all("record"))
            assert first == second
            assert setting == "auto" or set(first) == {0, 3}
        first, second = head.probe_all("plan")
        assert first == second


def route_through(prefill, port, decode):
    """As SGLang's router does: both servers get each request, with a number to meet by."""
    rooms = itertools.count(1)

    def generate(stock, texts, sampling, **more):
        more.update(bootstrap_host=["127.0.0.1"] * len(texts), bootstrap_port=[port] * len(texts))
        more["bootstrap_room"] = [next(rooms) for _ in texts]
        with ThreadPoolExecutor(1) as pool:
            sent = pool.submit(prefill.generate, texts, sampling, **more)
            replies = stock(texts, sampling, **more)
            sent.result()
        return replies

    wrap(decode, "generate", generate)


@contextlib.contextmanager
def disaggregated(models, worker, *for_prefill, for_both=()):
    port = free_port()
    shared = ["--disaggregation-bootstrap-port", port, *fleet.LOOKUP, *for_both]
    flags = [[*shared, "--disaggregation-mode", mode] for mode in ("prefill", "decode")]
    flags[0] += for_prefill
    if not HAS_V1:  # the default registers its memory with CUDA
        flags[1] += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
    with together(models, worker, flags, condition="transfers_on_loopback") as (prefill, decode):
        route_through(prefill, port, decode)
        yield prefill, decode


@pytest.mark.parametrize("worker", ["chain", "overlap"])
def test_a_prefill_server_and_a_decode_server(tiny, worker):
    counts = (60, 60, 30, 31, 32)
    requests = [Request(prompt, count) for prompt, count in zip(prompts(5), counts, strict=True)]
    whole = run(tiny.shared(worker), requests, ALWAYS, watch_draft=True)
    with disaggregated(tiny, worker) as (prefill, decode):
        prefill.set(speculative_disable_batch_threshold=0)  # its peer needs the draft all the same
        for setting in (ALWAYS, THRESHOLD, Flip(0.5), 0):
            result = run(decode, requests, setting, watch_draft=True)
            assert result.tokens == tiny.greedy(requests), setting
            assert draft_kv_gap(result, whole) < 1e-4, setting
            assert (result.accepted > 0) == (setting != 0)
            assert (result.counters["plain_steps"] > 0) == (setting != ALWAYS)
        if fleet.LOOKUP:
            lookups.assert_every_mode(tiny, decode)
        soak.assert_nothing_is_held(decode)


@pytest.mark.skipif(not since("1.0.1"), reason="only this release is served so")
@pytest.mark.parametrize("worker", ["overlap", "dflash"])
def test_a_pipelined_prefill_server(tmp_path, worker):
    requests = [Request(prompt, 30) for prompt in prompts(3)]
    if worker == "overlap":  # SGLang pipelines no EAGLE-3
        target, draft, algorithm = architectures.eagle(tmp_path)
        models = fleet.Models(target, draft, "--speculative-algorithm", algorithm)
    else:  # SGLang's Llama passes no tapped state on to the next stage
        models = fleet.tiny_models(tmp_path)
        taps = {"mask_token_id": tiny_block.MASK, "target_layer_ids": [5, 6]}
        tiny_block.write_dflash(tmp_path / worker, models.target, dflash_config=taps)
    auto = ["--speculative-disable-batch-threshold", "auto"]
    with disaggregated(models, worker, "--pp-size", 2, for_both=auto) as (prefill, decode):
        assert run(decode, requests, "keep").tokens == models.greedy(requests)
        prefill.set(speculative_disable_batch_threshold=0)  # its peer needs the draft all the same
        for setting in (ALWAYS, Flip(0.5)):
            result = run(decode, requests, setting, watch_draft=True)
            assert result.tokens == models.greedy(requests), setting
            assert result.accepted > 0
            assert (result.counters["plain_steps"] > 0) == (setting != ALWAYS)
            assert all((rows[:4] != 1).all() for rows in result.draft_kv), "no draft's KV came"
        stages = prefill.probe_all("status")
        assert [(each["threshold"], each["plain_steps"]) for each in stages] == [(0, 0)] * 2
        soak.assert_nothing_is_held(decode)


@pytest.mark.skipif(not since("1.0.1"), reason="only this release switches it")
def test_such_a_pair_with_multi_layer_eagle(tmp_path):
    target, requests = layered.mimo_v2(tmp_path), [Request(prompt, 30) for prompt in prompts(3)]
    models = fleet.Models(target, target, "--skip-server-warmup")
    with models.start("plain-overlap") as plain:
        expected = run(plain, requests, flush=False).tokens
    eagle = ["--speculative-algorithm", "EAGLE"]
    with disaggregated(models, "overlap", for_both=eagle) as (_, decode):
        assert decode.probe("status")["worker"] == "MultiLayerEagleWorkerV2"
        for setting in (ALWAYS, Flip(0.5), 0):
            result = run(decode, requests, setting)
            assert result.tokens == expected, setting
            assert (result.accepted > 0) == (setting != 0)
            assert (result.counters["plain_steps"] > 0) == (setting != ALWAYS)
        soak.assert_nothing_is_held(decode)


@pytest.mark.skipif(not fleet.LOOKUP, reason="lookup needs 1.0.1")
def test_such_a_pair_with_no_draft(tiny):
    requests = [Request(prompt, 30) for prompt in prompts(3)]
    with disaggregated(tiny, "lookup") as (_, decode):
        for setting in (0, Flip(0.5)):
            assert run(decode, requests, setting).tokens == tiny.greedy(requests)
        lookups.assert_every_mode(tiny, decode)
        soak.assert_nothing_is_held(decode)
