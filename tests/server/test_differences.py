"""What differs from a plain server is what doctor lists, and is the same in both modes."""

import pytest

from specdial.operating.client import RequestError, greedy
from specdial.tools.gpucheck import tiny as tiny_files
from support import HAS_V1, fleet, gpu_backends, replies, since
from support.forked import in_fork
from support.runs import ALWAYS, Request, control, prompts, run

# For EAGLE-3 with overlap.
COUNT = 5 if since("1.0.1") else 4 if since("0.5.19") else 2


def listed(tiny, worker, *flags):
    return "\n".join(tiny.doctor(worker, *flags)["differences"])


def assert_rejected(server, body, message):
    for mode in (0, ALWAYS):
        control(server, mode)
        with pytest.raises(RequestError, match=message) as rejection:
            server.call("/generate", body)
        assert rejection.value.status == 400


def test_doctor_prints_them_without_our_flags_too(tiny):
    report = tiny.doctor("overlap", threshold=None)
    assert (report["format"], len(report["differences"])) == (1, COUNT)
    assert "have 4 tokens less of the context" in report["differences"][0]
    flags, variables = tiny.flags("overlap", threshold=None)
    _, text = in_fork(["doctor", "--device", "cpu", *flags], variables)
    rows = text.partition("Unlike plain")[2].splitlines()[:-1]
    assert [row.strip() for row in rows] == report["differences"]
    assert tiny.doctor("plain")["differences"] == []


def assert_fills_the_context(models, server, context, modes):
    """The longest request that a plain server takes. Its neighbour has the table's next row."""
    (prompt,), (other,) = prompts(1, 0, context - 14, context - 14), prompts(1, 1, 5, 5)
    longest = 14 - (not since("1.0.1"))
    requests = [Request(prompt, longest), Request(other, 20)]
    for mode in modes:
        result = run(server, requests, mode)
        assert result.modes[0] == bool(mode)
        for request, answer in zip(requests, result.tokens, strict=True):
            assert len(answer) >= request.tokens - 2  # before 1.0.1 SGLang keeps two back
            models.assert_greedy(request.prompt, answer)


@pytest.mark.parametrize("worker", ["overlap", *fleet.in_full_only("tree", *fleet.OTHERS)])
def test_a_request_has_a_plain_servers_context(tiny, worker, server, plain):
    assert "tokens less" not in listed(tiny, worker)
    assert_fills_the_context(tiny, server, tiny_files.CONTEXT, (0, ALWAYS))
    (prompt,) = prompts(1, shortest=490, longest=490)
    for tokens in range(20, 24):
        body = {"input_ids": prompt, "sampling_params": greedy(tokens)}
        ours, theirs = (replies.fetch(each, "/generate", body) for each in (server, plain))
        assert (ours[0], ours[1].get("output_ids")) == (theirs[0], theirs[1].get("output_ids"))
    assert ours[0] == 400


@pytest.mark.parametrize("worker", fleet.EVERY_WORKER)
def test_eagle_reuses_a_repeated_prompt_as_on_a_plain_server(tiny, worker, server):
    lost = not since("1.0.1")
    assert f"a {'cached' if lost else 'partly cached'} prompt" in listed(tiny, worker)
    (prompt,) = prompts(1, seed=2, shortest=40, longest=40)
    request = [Request(prompt, 20)]
    fresh = run(server, request, ALWAYS)
    for first, second in ((0, 0), (0, ALWAYS), (ALWAYS, 0)):
        run(server, request, first)
        hit = run(server, request, second, flush=False)
        assert hit.total("cached_tokens") == 39 - lost
        assert hit.tokens == tiny.greedy(request)
        assert hit.accepted == (fresh.accepted if second else 0)
    partly = run(server, [Request([*prompt[:30], prompt[30] + 1, 5], 4)], 0, flush=False)
    assert partly.total("cached_tokens") == 29


@pytest.mark.skipif(not since("1.0.1"), reason="earlier releases reuse one token less")
@pytest.mark.parametrize("worker", ["overlap"])
def test_input_logprobs_limit_the_reuse_as_on_a_plain_server(server, plain):
    (prompt,) = prompts(1, seed=2, shortest=40, longest=40)
    body = {"input_ids": prompt, "sampling_params": greedy(4), "return_logprob": True}
    for start in (0, 1, 20, 39):
        twice = []
        for each in (server, plain):
            each.flush_cache()
            each.call("/generate", body)
            twice.append(each.call("/generate", {**body, "logprob_start_len": start})["meta_info"])
        assert not list(replies.differences(*(meta["input_token_logprobs"] for meta in twice)))
        assert [meta["cached_tokens"] for meta in twice] == [start, start]


@pytest.mark.full
@pytest.mark.parametrize("backend", ["fa3", "flashinfer"])
def test_the_deeper_chain_of_auto_takes_none_of_the_context(tmp_path, backend):
    shallow = gpu_backends.shallow_models(tmp_path)
    method = ["--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", shallow.draft]
    flags = [*method, "--speculative-disable-batch-threshold", "auto", fleet.SKIP_SELF_CHECK]
    options = {"sizes": (2,), "context": 64}
    with gpu_backends.start(shallow, backend, "plain-overlap", *flags, **options) as server:
        assert_fills_the_context(shallow, server, 64, ["2:7"])
        assert {step["depth"] for step in server.probe("record")[0]} == {7}


@pytest.mark.skipif(HAS_V1, reason="these releases have neither")
def test_beam_search_and_sampling_masks_are_rejected(tiny):
    assert "beam search and return_sampling_mask are rejected" in listed(tiny, "overlap")
    server, prompt = tiny.shared("overlap"), {"input_ids": [5, 6]}
    beams = {**prompt, "sampling_params": greedy(3, beam_width=2)}
    assert_rejected(server, beams, "Beam search is not supported with speculative")
    masks = {**prompt, "sampling_params": greedy(3), "return_sampling_mask": True}
    assert_rejected(server, masks, "return_sampling_mask is not supported with speculative")


@pytest.mark.full
@pytest.mark.skipif(not since("1.0.1"), reason="only this release has it")
def test_a_bidirectional_prefix_is_rejected(tmp_path):
    shallow = gpu_backends.shallow_models(tmp_path)
    assert "bidir_prefix_len is rejected" in listed(shallow, "overlap")
    flags = ["--attention-backend", "triton", "--skip-server-warmup", fleet.SKIP_SELF_CHECK]
    body = {"input_ids": [5, 6, 7], "sampling_params": greedy(3), "bidir_prefix_len": 2}
    with shallow.start("overlap", *flags) as server:
        with pytest.raises(RequestError, match="cannot be combined with EAGLE") as rejection:
            server.call("/generate", body)
        assert rejection.value.status == 400
