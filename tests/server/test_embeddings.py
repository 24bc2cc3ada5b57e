"""A prompt that is given as embeddings."""

import pytest

from specdial.operating.client import RequestError, greedy
from specdial.tools.gpucheck import tiny as tiny_files
from support import architectures, fleet, since
from support.runs import ALWAYS, Flip, control, prompts

(PROMPT,) = prompts(1)
# Older releases cast the embeddings to bfloat16.
FLAGS = ["--disable-radix-cache", "--dtype", "bfloat16"]
ROUNDING = 0.2  # of a logit, in bfloat16; the logits' deviation is 3


def ask(server):
    table = tiny_files.target_weights(tiny_files.VOCABULARY)["model.embed_tokens.weight"]
    body = {"input_embeds": table[PROMPT].tolist(), "sampling_params": greedy(16)}
    return server.call("/generate", body)["output_ids"]


def assert_answers(models, server):
    for mode in (ALWAYS, Flip(1.0)):
        control(server, mode)
        before, output = server.status()["speculative_steps"], ask(server)
        assert server.status()["speculative_steps"] > before
        logits = models.logits(PROMPT + output)[len(PROMPT) - 1 : -1]
        assert (logits.amax(-1) - logits[range(16), output]).max() < ROUNDING


@pytest.mark.skipif(since("1.0.1"), reason="this release refuses them under speculation")
class TestServed:
    @pytest.mark.parametrize("worker", ["chain", *fleet.in_full_only("overlap")])
    def test_eagle3(self, tiny, worker):
        with tiny.start(worker, *FLAGS) as server:
            assert_answers(tiny, server)

    @pytest.mark.full
    @pytest.mark.parametrize("worker", ["chain", "overlap"])
    def test_a_draft_model_that_is_narrower_than_the_embeddings(
        self, tiny, tmp_path, worker, monkeypatch
    ):
        monkeypatch.setitem(architectures.SHAPE, "hidden_size", tiny_files.WIDTH // 2)
        draft = architectures.write(tmp_path, "llama", num_hidden_layers=1, **architectures.GROUPED)
        models = fleet.Models(tiny.target, draft)
        with models.start(worker, "--speculative-algorithm", "STANDALONE", *FLAGS) as server:
            assert_answers(tiny, server)


@pytest.mark.skipif(not since("1.0.1"), reason="the other releases serve them")
@pytest.mark.full
def test_the_refusal_does_not_depend_on_the_mode(tiny):
    with tiny.start("overlap", *FLAGS) as server:
        for mode in (0, ALWAYS):
            control(server, mode)
            with pytest.raises(RequestError, match="input_embeds is provided while speculative"):
                ask(server)
