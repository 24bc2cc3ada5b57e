"""Beyond a sliding window, each kind of step on each backend gives transformers' logprobs."""

import pytest
import torch
from safetensors.torch import load_file

from specdial.tools.gpucheck import tiny
from support import architectures, families, fleet, gpu_backends, since
from support.runs import Request, prompts, run

pytestmark = pytest.mark.full
WINDOW = 12
SCHEDULE = "1:3,2:1"


def hill(backend):
    """Load rises to an off step, and falls again. Every text outgrows the window."""
    # There even a plain server's prefill ignores the window.
    short = backend == "flashinfer" and not since("1.0.1")
    texts = prompts(3, 5, 11, 12) if short else prompts(3, 5, 14, 18)
    return [Request(texts[n], tokens, at=2 * n) for n, tokens in enumerate((22, 8, 3))]


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """Gemma 2, which every release serves on every backend. The draft knows no window."""
    folder = tmp_path_factory.mktemp("windowed")
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": tiny.HEAD_DIM}
    plain = {"query_pre_attn_scalar": 16, "tie_word_embeddings": True, "initializer_range": 0.05}
    plain["hidden_act"] = "gelu_pytorch_tanh"  # real configs have it, and SGLang reads it
    plain["attn_logit_softcapping"] = 0.0  # transformers' default attention leaves it out
    plain["final_logit_softcapping"] = None  # Triton's interpreter lacks that kernel's tanh
    target = architectures.write(
        folder / "target", "gemma2", num_hidden_layers=2, sliding_window=WINDOW, **heads, **plain
    )
    table = load_file(target / "model.safetensors")["model.embed_tokens.weight"]
    draft = tiny.write_target(folder / "draft", num_hidden_layers=1)
    shared = {"model.embed_tokens.weight": table * 20, "lm_head.weight": table}
    families.edit(draft, lambda weights: weights.update(shared))
    return fleet.Models(target, draft, "--speculative-algorithm", "STANDALONE")


@pytest.mark.parametrize("worker", ["chain", "tree"])
@pytest.mark.parametrize("backend", gpu_backends.BACKENDS)
def test_every_step_sees_the_whole_window(windowed, backend, worker):
    options = {"threshold": SCHEDULE, "sizes": (4,)}
    with gpu_backends.start(windowed, backend, worker, fleet.SKIP_SELF_CHECK, **options) as server:
        result = run(server, hill(backend), SCHEDULE, return_logprob=True)
    for request, reply in zip(hill(backend), result.replies, strict=True):
        logprobs, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
        right = windowed.logits([*request.prompt, *tokens]).log_softmax(-1)
        best = right[len(request.prompt) - 1 : -1].max(-1)
        torch.testing.assert_close(torch.tensor(logprobs), best.values, atol=2e-4, rtol=0)
        assert list(tokens) == best.indices.tolist()
    assert {step["depth"] for step in result.steps} == {0, 1, 3}
    assert {step["backend"] for step in result.steps} == {gpu_backends.BACKENDS[backend]}
    assert result.accepted > 5
