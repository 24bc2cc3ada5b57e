"""Each refusal of docs/support.md, on each release that has the setting.

`doctor` resolves the flags with the server's own code. test_launch.py shows that a refusal there
stops a real start-up before any weights load.
"""

import pytest

from specdial.catalog.supported import RELEASES
from specdial.tools.gpucheck import tiny_block
from support import RELEASE, since
from support.counting import LAUNCHES

DRAFT = "--speculative-draft-model-path"
OLD = tuple(version for version, release in RELEASES.items() if release.has_v1_worker)
NEW = tuple(version for version in RELEASES if version not in OLD)
# The flags, of which the refusal names the first, and the releases that have it.
FLAGS = [
    ("--pp-size 2", OLD + NEW),
    ("--enable-pdmux --chunked-prefill-size -1", OLD + NEW[:5]),
    ("--mamba-scheduler-strategy extra_buffer", OLD),
    ("--speculative-algorithm DFLY", NEW[5:]),
    ("--speculative-adaptive", OLD[1:] + NEW),
    ("--enable-hisparse --disable-radix-cache", OLD[1:] + NEW),
    ("--elastic-ep-backend mooncake", NEW),
    ("--enable-paged-experts", NEW[4:]),
]
VARIABLES = [
    ("SGLANG_SCHEDULER_SKIP_ALL_GATHER", OLD + NEW),
    ("SGLANG_ENABLE_DP_SPEC_PREFILL_COORDINATION", NEW[2:]),
]


def here(table):
    return [setting for setting, releases in table if RELEASE in releases]


def refusal(tiny, *more, **environment):
    (reason,) = tiny.doctor("chain", *more, environment=environment)["refused"]
    assert "specdial cannot switch" in reason
    return reason


@pytest.mark.parametrize("flags", here(FLAGS), ids=lambda flags: flags.split()[0])
def test_a_flag(tiny, flags):
    assert flags.split()[0] in refusal(tiny, *flags.split())


@pytest.mark.parametrize("variable", here(VARIABLES))
def test_a_variable(tiny, variable):
    assert variable in refusal(tiny, **{variable: "1"})


@pytest.mark.skipif(since("0.5.23"), reason="it serves LoRA")
@pytest.mark.parametrize("flags", ["--enable-lora", "--lora-paths mine"])
def test_lora_on_an_earlier_release(tiny, flags):
    (reason,) = tiny.doctor("ngram", *flags.split())["refused"]
    assert "specdial does not support LoRA on this SGLang" in reason


@pytest.mark.skipif(not since("0.5.23") or since("1.0.1"), reason="it has none, or serves them")
def test_loras_own_runner_for_experts_on_an_earlier_release(tiny):
    flags = ["--enable-lora", "--lora-backend", "triton_v2", "--moe-runner-backend", "lora_triton"]
    (reason,) = tiny.doctor("chain", *flags)["refused"]
    assert "specdial does not support --moe-runner-backend lora_* on this SGLang" in reason


@pytest.mark.skipif(since("1.0.1"), reason="it serves them")
@pytest.mark.parametrize(
    ("flags", "feature"),
    [
        ("--enable-multi-layer-eagle", "multi-layer EAGLE"),
        ("--pp-size 2 --disaggregation-mode prefill", "--pp-size for PD prefill"),
    ],
)
def test_layers_and_a_pipelined_prefill_on_an_earlier_release(tiny, flags, feature):
    (reason,) = tiny.doctor("chain", *flags.split())["refused"]
    assert f"specdial does not support {feature} on this SGLang" in reason


@pytest.mark.skipif(not since("1.0.1"), reason="only this release has lookup")
def test_a_pipelined_prefill_with_no_draft(tiny):
    (reason,) = tiny.doctor("lookup", "--pp-size", 2, "--disaggregation-mode", "prefill")["refused"]
    assert "--pp-size above 1, except on a PD prefill server that has a draft" in reason


@pytest.mark.skipif(not since("1.0.1"), reason="only this release has the model")
def test_a_lower_depth_for_a_draft_that_is_on_or_off(tiny, tmp_path):
    model = LAUNCHES["ernie-5.5-mtp"].model.write(tmp_path / "ernie")
    flags = ["--model-path", model, DRAFT, model, "--speculative-algorithm", "EAGLE"]
    flags += ["--load-format", "dummy", "--dtype", "bfloat16"]
    report = tiny.doctor("chain", *flags, threshold="8:3")
    assert (report["ok"], report["draft_upkeep"], report["off_step"]) == (True, "extend", "verify")
    (reason,) = tiny.doctor("chain", *flags, threshold="8:3,16:1")["refused"]
    assert "either on or off here. Use only the depths 0 and 3" in reason


@pytest.mark.skipif(
    not since("0.5.12") or since("1.0.1"), reason="it has no DFlash, or switches it"
)
def test_a_block_draft_on_an_earlier_release(tiny):
    (reason,) = tiny.doctor("dflash")["refused"]
    assert "specdial can switch DFlash only on SGLang 1.0.1" in reason


@pytest.mark.skipif(not since("1.0.1"), reason="only this release has the worker")
def test_a_block_draft_that_has_a_worker_of_its_own(tiny, tmp_path):
    draft = tiny_block.write_dflash(tmp_path, tiny.target, dflash_config={"mtp_t1_residual": True})
    (reason,) = tiny.doctor("dflash", "--speculative-draft-model-path", draft)["refused"]
    assert (
        "specdial cannot switch under SGLang's DMTPWorkerV2, which this DFlash draft takes"
        in reason
    )


@pytest.mark.skipif(not since("1.0.1"), reason="only this release has the flag")
def test_a_block_draft_with_the_megakernel(tiny):
    (reason,) = tiny.doctor("dflash", "--enable-nvidia-megakernel")["refused"]
    assert "specdial cannot switch under --enable-nvidia-megakernel with DFlash" in reason
