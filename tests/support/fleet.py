"""The servers that tests share, by name."""

import functools
import json

import pytest
import torch

from specdial.tools.gpucheck import tiny, tiny_block
from support import HAS_V1, RELEASE, since
from support.forked import ForkedServer, in_fork
from support.runs import THRESHOLD

CHAIN = ["--speculative-eagle-topk", 1, "--speculative-num-draft-tokens", 4]
TREE = ["--speculative-eagle-topk", 4, "--speculative-num-draft-tokens", 8]
SMALL_TRIE = ["--speculative-ngram-capacity", 100_000]  # the default takes gigabytes
# By name: the draft's shape, and whether overlap scheduling is on.
WORKERS = {"chain": (CHAIN, False), "tree": (TREE, False), "overlap": (CHAIN, True)}
if not HAS_V1:
    WORKERS["overlap-tree"] = (TREE, True)
# The methods that are not EAGLE's, each on its release's default worker.
OTHERS = {"ngram": not HAS_V1, "draft-model": RELEASE != "0.5.9"}
BLOCKS = {name.lower(): write for name, write in tiny_block.WRITERS.items()}
if since("1.0.1"):
    OTHERS |= dict.fromkeys([*BLOCKS, "lookup"], True)


def in_full_only(*names):
    return [pytest.param(name, marks=pytest.mark.full) for name in names]


# Between them, these two have both shapes and both settings of overlap. test_switch.py has all.
MAIN = ["tree", "overlap"]
EVERY_WORKER = ["overlap", *in_full_only("tree")]
# The older releases have another class of worker without overlap.
EACH_CLASS = ["overlap", *in_full_only("chain") * HAS_V1]
# Those that verify and sample in code of their own. A draft model does so in EAGLE's.
VERIFIERS = [name for name in OTHERS if name != "draft-model"]
EVERY_VERIFIER = [*EVERY_WORKER, *in_full_only(*VERIFIERS)]

LARGEST_GRAPH = "--cuda-graph-max-bs" if HAS_V1 else "--cuda-graph-max-bs-decode"
GRAPHS = {"SPECDIAL_CPU_GRAPHS": "1"}
RANK_KEY = "data_parallel_rank" if HAS_V1 else "routed_dp_rank"
LOOKUP = ["--speculative-lookup", "on"] if since("1.0.1") else []
SKIP_SELF_CHECK = "--speculative-skip-self-check"


def with_lookup(worker):
    """The flags that turn it on, if this worker can have it."""
    return LOOKUP if "tree" not in worker and worker != "ngram" else []


def setting(wide):
    """At launch. Only `auto` builds lookup's wide depths, which make a start slower."""
    return "auto" if wide and LOOKUP else THRESHOLD


def attention_dp(ranks):
    split = (
        ["--attn-dp-size", ranks]
        if since("0.5.22")
        else ["--dp-size", ranks, "--enable-dp-attention"]
    )
    return ["--tp-size", ranks, *split]


def assert_self_check_passed(log):
    if "specdial: attached" in log:
        assert "specdial: the self-check passed" in log, log.partition("specdial: attached")[2]


def worker_class(worker):
    return "EAGLEWorker" if HAS_V1 and not WORKERS[worker][1] else "EAGLEWorkerV2"


def overlap_setting(overlap):
    """Flags and variables."""
    if overlap:
        return [], {"SGLANG_ENABLE_SPEC_V2": "True"} if RELEASE == "0.5.9" else {}
    return ["--disable-overlap-schedule"], {}


class Models:
    def __init__(self, target, draft, *always):
        """`always` are flags for every server."""
        self.target, self.draft, self.always = target, draft, always
        self.servers, self.answers = {}, {}

    def flags(self, worker="plain", threshold=THRESHOLD):
        """A worker is in WORKERS or OTHERS, or plain or plain-overlap. No threshold is stock."""
        flags = ["--model-path", self.target, "--dtype", "float32", "--max-total-tokens", 4096]
        overlap, variables = overlap_setting(OTHERS.get(worker, "overlap" in worker))
        if worker in WORKERS:
            flags += ["--speculative-algorithm", "EAGLE3", "--speculative-num-steps", 3]
            flags += ["--speculative-draft-model-path", self.draft, *WORKERS[worker][0]]
        elif worker == "ngram":  # a tree, as SGLang's own flags give
            flags += ["--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", 6]
            flags += SMALL_TRIE
        elif worker == "draft-model":
            flags += ["--speculative-algorithm", "STANDALONE", "--speculative-num-steps", 3]
            flags += ["--speculative-draft-model-path", self.draft.with_name("small"), *CHAIN]
        elif worker in BLOCKS:
            flags += ["--speculative-algorithm", worker.upper()]
            flags += ["--speculative-draft-model-path", self.block_draft(worker)]
        if "plain" not in worker and threshold is not None:
            name = "batch-schedule" if ":" in str(threshold) else "disable-batch-threshold"
            flags += [f"--speculative-{name}", threshold]
        return [*flags, *overlap, *self.always], variables

    def block_draft(self, worker):
        folder = self.target.with_name(worker)
        return folder if folder.exists() else BLOCKS[worker](folder, self.target)

    def start(
        self, worker="plain", *more, threshold=THRESHOLD, environment=None, sound=True, **planted
    ):
        """A server of the caller's own, to use in a `with` block.

        The self-check must pass every `sound` server that runs it. `planted` is a fault or a
        condition, as `ForkedServer` takes them.
        """
        flags, variables = self.flags(worker, threshold)
        server = ForkedServer([*flags, *more], {**variables, **(environment or {})}, **planted)
        try:
            server.wait()
            if sound and not {SKIP_SELF_CHECK, "prefill"} & set(map(str, more)):
                assert_self_check_passed(server.log)
        except BaseException:
            server.stop()
            raise
        return server

    def doctor(self, worker, *more, threshold=THRESHOLD, environment=None, prepare=None):
        """Doctor's report on the flags that `start` would give."""
        flags, variables = self.flags(worker, threshold)
        arguments = ["doctor", "--json", "--device", "cpu", *flags, *more]
        status, output = in_fork(arguments, {**variables, **(environment or {})}, prepare)
        report = json.loads(output)
        expected = (
            (1, False) if report["refused"] else (2, None) if report["unchecked"] else (0, True)
        )
        assert (status, report["ok"]) == expected
        return report

    def shared(self, worker="plain"):
        if worker not in self.servers or not self.servers[worker].running:
            flags = [
                "--enable-metrics",
                "--enable-return-hidden-states",
                "--enable-custom-logit-processor",
            ]
            self.servers[worker] = self.start(worker, *flags, condition="dozing")
        return self.servers[worker]

    def plain_like(self, worker):
        """Plain decoding with the same overlap setting, which decides when penalties count."""
        overlap = OTHERS[worker] if worker in OTHERS else WORKERS[worker][1]
        return self.shared("plain-overlap" if overlap else "plain")

    def stop(self):
        for server in self.servers.values():
            server.stop()

    @functools.cached_property
    def model(self):
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self.target, dtype=torch.float32)

    @functools.cached_property
    def tokenizer(self):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.target)

    def _greedy(self, prompt, count):
        tokens = self.answers.setdefault(prompt, [])
        cache, step = None, torch.tensor([[*prompt, *tokens]])
        with torch.no_grad():
            while len(tokens) < count:
                output = self.model(step, past_key_values=cache, use_cache=True)
                cache, step = output.past_key_values, output.logits[:, -1:].argmax(-1)
                tokens.append(int(step))
        return tokens[:count]

    def logits(self, tokens):
        with torch.no_grad():
            return self.model(torch.tensor([tokens])).logits[0]

    def assert_greedy(self, prompt, output):
        """Checks a whole answer in one pass. A small gap would mean rounding, not a fault."""
        logits = self.logits(prompt + output)[len(prompt) - 1 : -1]
        gaps = logits.amax(-1) - logits[range(len(output)), output]
        wrong = gaps.nonzero().flatten().tolist()
        assert not wrong, f"tokens differ at {wrong[0]}, with a logit gap of {gaps[wrong[0]]:.2g}"

    def greedy(self, requests):
        """What transformers generates."""
        return [self._greedy(tuple(request.prompt), request.tokens) for request in requests]


def tiny_models(folder, target=None, **both):
    """The keywords change both configs, and `target` only the target's."""
    target = tiny.write_target(folder / "target", **both, **(target or {}))
    tiny.write_target(folder / "small", **{**both, "num_hidden_layers": 4})
    return Models(target, tiny.write_draft(folder / "draft", **both))
