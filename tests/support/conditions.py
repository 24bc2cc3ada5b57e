"""What a server must get right, but no flag brings about on a CPU. Each runs before it starts."""

import argparse
import sys

import torch
import yaml

from specdial.runtime.upkeep import coverage, parking
from specdial.wrapping import on_import, swapped, wrap
from support import RELEASE, REPO
from support.attachment import around_attaching


def draft_ring():
    """SGLang gives a draft with a window its ring on CUDA alone."""
    from sglang.srt.speculative import dflash_draft_ring

    def on_cuda(stock, *args, **kwargs):
        return stock(*args, **{**kwargs, "is_cuda": True})

    wrap(dflash_draft_ring, "draft_kv_ring_unsupported_reason", on_cuda)


def dozing():
    """An idle scheduler wakes each second, which adds up over the shared servers. A request still
    wakes it at once."""
    from sglang.srt.managers.scheduler import Scheduler

    naps = 0

    def poll(stock, milliseconds):
        nonlocal naps
        ready = stock(milliseconds * (1 if naps < 5 else 30))
        naps = 0 if ready else naps + 1
        return ready

    def start(stock, scheduler, *args, **kwargs):
        stock(scheduler, *args, **kwargs)
        wrap(scheduler.idle_sleeper.poller, "poll", poll)

    wrap(Scheduler, "__init__", start)


def unlisted_draft():
    """No fill covers it, so it is kept warm."""
    coverage.has_one_layer = lambda draft: False


def no_shorter_way():
    """The draft's own forward pass is its fill."""
    coverage.DRAFTS = {}


def by_blocks():
    """Block verification, whose flag SGLang takes only for a GPU."""
    from sglang.srt.runtime_context import get_context

    def attach(stock, attachment):
        get_context().override("test", speculative_use_block_verification=True)
        return stock(attachment)

    def accept(stock, **kwargs):
        assert kwargs.get("block_verification"), "it verifies token by token"
        return stock(**kwargs)

    around_attaching(attach)
    on_import("sglang.srt.speculative.eagle_utils")(
        lambda module: wrap(module, "chain_speculative_sampling_triton", accept)
    )


def block_draft_by_blocks():
    """The same for DFlash and DSpark, whose workers read the flag as they are made."""
    from sglang.srt.runtime_context import get_context

    def make_worker(stock, *args, **kwargs):
        get_context().override("test", speculative_use_block_verification=True)
        return stock(*args, **kwargs)

    def accept(stock, *args, **kwargs):
        assert kwargs.get("block_verification"), "it verifies token by token"
        print("verified by blocks", flush=True)
        return stock(*args, **kwargs)

    on_import("sglang.srt.managers.scheduler")(
        lambda module: wrap(module.Scheduler, "maybe_init_draft_worker", make_worker)
    )
    on_import("sglang.kernels.ops.speculative.dspark.dspark_accept")(
        lambda module: wrap(module, "chain_speculative_sampling_triton", accept)
    )


def kv_scales():
    """The draft's, as a checkpoint would give them. A fill that left them out would be far off."""

    def scale(stock, filler, *args):
        for layer in filler.runner.model.modules():
            if hasattr(layer, "k_scale_float"):
                layer.k_scale_float, layer.v_scale_float = 0.25, 2.0
        stock(filler, *args)

    wrap(parking.BaseDraft, "start_upkeep", scale)


def audited():
    """What gpu-check's launcher adds."""
    from specdial.tools.gpucheck import audit

    audit.install()


def forced_retraction(interval=23):
    """SGLang's own test switch, which it reads at import."""
    from sglang.srt.managers import scheduler

    scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = True, interval


def frequent_retraction():
    forced_retraction(3)


def verify_without_its_mask():
    """What FlashAttention does at a top-k of 1."""
    from specdial.cpu import attention

    wrap(attention, "verify_shape", lambda stock, *args: stock(*args[:-1], None))


def told_of_deterministic_inference():
    """Only the switch sees the flag, whose kernels need a GPU."""

    def attach(stock, attachment):
        with swapped(attachment.scheduler.server_args, enable_deterministic_inference=True):
            stock(attachment)

    around_attaching(attach)


def transfers_on_loopback():
    """What a PD pair needs on a machine without RDMA."""
    from support import mooncake

    mooncake.install()
    if RELEASE == "0.5.23":  # it would pin memory and record CUDA events
        from sglang.srt.disaggregation.mooncake.conn import MooncakeKVSender

        MooncakeKVSender.supports_host_tensor_indices = False
        torch.cuda.Event = torch.cpu.Event


def with_toy_method():
    """As if another package were installed, which adds a method."""
    sys.path.append(str(REPO / "tests/support/toy"))


def _launched_by(build):
    """Another program makes the ServerArgs from the flags, in place of SGLang's command line."""
    from sglang.srt import server_args

    server_args.prepare_server_args = lambda flags: build(server_args.ServerArgs, flags)


def inside_a_parser():
    """Dynamo adds SGLang's flags to a parser of its own."""

    def build(kind, flags):
        parser = argparse.ArgumentParser()
        parser.add_argument("--endpoint")
        kind.add_cli_args(parser)
        return kind.from_cli_args(parser.parse_args(["--endpoint=theirs", *flags]))

    _launched_by(build)


def inside_a_parser_with_prefixes():
    """slime renames each flag as it is added, and hands the values to ServerArgs as keywords."""

    def build(kind, flags):
        parser = argparse.ArgumentParser()
        add = parser.add_argument

        def renamed(word):
            return f"--sglang-{word.lstrip('-')}" if word.startswith("-") else word

        with swapped(parser, add_argument=lambda *names, **how: add(*map(renamed, names), **how)):
            kind.add_cli_args(parser)
        values = vars(parser.parse_args(list(map(renamed, flags))))
        given = {name: value for name, value in values.items() if value != parser.get_default(name)}
        return kind(**{name.removeprefix("sglang_"): value for name, value in given.items()})

    _launched_by(build)


def from_keywords():
    """verl passes values from YAML, so a threshold arrives as a number."""

    def build(kind, flags):
        keywords = {}
        for flag, following in zip(flags, [*flags[1:], "--"], strict=True):
            if flag.startswith("--"):
                value = True if following.startswith("--") else yaml.safe_load(following)
                keywords[flag[2:].replace("-", "_")] = value
        assert keywords["speculative_disable_batch_threshold"] == 2
        return kind(**keywords)

    _launched_by(build)


def lacking_features():
    """The gate reads an SGLang that has lost a need of some features, or a mend."""
    from specdial.patching import fit

    lost = (
        "ngram",
        "weight-updates",
        "sessions",
        "ollama",
        "parsers",
        "decode",
        "fill",
        "cut-fill",
    )
    wrap(fit.Fit, "problems_of", lambda stock, self, name: ["a.py is gone"] * (name in lost))


def quick_lora():
    from support import lora_kernels

    lora_kernels.install()


def lora_under_dp_graphs():
    from support import lora_kernels

    lora_kernels.install()
    lora_kernels.supply_gathers()
    lora_kernels.leave_ranks_uneven()


def lora_of_triton_v2():
    from support import lora_kernels

    lora_kernels.supply_triton_v2()


def lora_on_experts():
    from support import loras

    quick_lora()
    loras.with_experts()
