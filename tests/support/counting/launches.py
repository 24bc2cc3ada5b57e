"""The launches that are counted: SGLang's own recipes, and some that strain the cap."""

from dataclasses import dataclass, replace
from itertools import pairwise

from support.counting.models import grouped, latent, qwen
from support.counting.models.base import Model, block_draft_for, dspark_for


@dataclass(frozen=True)
class Launch:
    gpu: str
    model: Model
    flags: str
    draft: Model | None = None

    @property
    def ranks(self):
        return int(dict(pairwise(self.flags.split())).get("--tp", 1))

    def but(self, more="", **changes):
        return replace(self, flags=f"{self.flags} {more}", **changes)

    def write(self, folder):
        """Writes the models' folders, and returns the server's flags."""
        flags = ["--model-path", self.model.write(folder / "target"), *self.flags.split()]
        if self.draft:
            flags += ["--speculative-draft-model-path", self.draft.write(folder / "draft")]
        return flags


def chain(algorithm, steps):
    return (
        f"--speculative-algorithm {algorithm} --speculative-num-steps {steps} "
        f"--speculative-eagle-topk 1 --speculative-num-draft-tokens {steps + 1}"
    )


DFLASH = "--speculative-algorithm DFLASH"
DSPARK = "--speculative-algorithm DSPARK"
FP8_KV = "--kv-cache-dtype fp8_e4m3"
MTP, EAGLE3 = chain("EAGLE", 3), chain("EAGLE3", 3)
_QWEN_27B = Launch(
    "b200",
    qwen.QWEN3_27B,
    f"{FP8_KV} --mem-fraction-static 0.85 --chunked-prefill-size 2048 "
    "--mamba-radix-cache-strategy extra_buffer_lazy --mamba-ssm-dtype float32",
)
_GEMMA = Launch(
    "h200",
    grouped.GEMMA_4_31B,
    f"--tp 2 {chain('NEXTN', 5)} --mem-fraction-static 0.85",
    grouped.GEMMA_4_31B_ASSISTANT,
)
_GLM_5 = Launch("h200", latent.GLM_5, f"--tp 8 {chain('EAGLE', 5)}")

# With no speculative method. Without our flags, each is a plain server.
PLAIN_LAUNCHES = {
    "qwen3-8b-plain": Launch("h200", qwen.QWEN3_8B, ""),
    "qwen3-8b-plain-b200": Launch("b200", qwen.QWEN3_8B, "--tp 2 --page-size 64"),
    "gemma-4-31b-plain": Launch("h200", grouped.GEMMA_4_31B, "--tp 2 --mem-fraction-static 0.85"),
    "deepseek-v3-dp-plain": Launch("h200", latent.DEEPSEEK_V3, "--tp 8 --attn-dp-size 8"),
    "qwen3-next-plain": Launch("h100", qwen.QWEN3_NEXT, "--tp 4"),
    "nemotron-30b-plain": Launch("h200", grouped.NEMOTRON_30B, ""),
}
LAUNCHES = {
    "qwen3-8b-eagle3": Launch("h200", qwen.QWEN3_8B, EAGLE3, qwen.QWEN3_8B_EAGLE3),
    "qwen3-8b-dflash": Launch("h200", qwen.QWEN3_8B, DFLASH, qwen.QWEN3_8B_DFLASH),
    "qwen3-8b-dflash-ring": Launch("h200", qwen.QWEN3_8B, DFLASH, qwen.QWEN3_8B_SLIDING_DFLASH),
    "gemma-4-31b": _GEMMA,
    "gemma-4-31b-no-radix": _GEMMA.but("--disable-radix-cache"),
    "glm-5": _GLM_5.but("--mem-fraction-static 0.8"),
    "glm-5-dp": _GLM_5.but("--attn-dp-size 8 --mem-fraction-static 0.88"),
    "deepseek-v3-b200": Launch("b200", latent.DEEPSEEK_V3, f"--tp 8 {FP8_KV} {chain('EAGLE', 3)}"),
    "qwen3-8b-eagle3-h100": Launch("h100", qwen.QWEN3_8B, EAGLE3, qwen.QWEN3_8B_EAGLE3),
    "deepseek-v3-h200": Launch("h200", latent.DEEPSEEK_V3, f"--tp 8 {MTP}"),
    "deepseek-v3-dp": Launch("h200", latent.DEEPSEEK_V3, f"--tp 8 --attn-dp-size 8 {MTP}"),
    "deepseek-v3.2": Launch("h200", latent.DEEPSEEK_V3_2, f"--tp 8 {MTP}"),
    "deepseek-v4-flash": Launch(
        "b200", latent.DEEPSEEK_V4_FLASH, f"--tp 4 {MTP} --swa-full-tokens-ratio 0.1"
    ),
    "deepseek-v4-flash-dspark": Launch(
        "b200",
        latent.DEEPSEEK_V4_FLASH_WITH_DSPARK,
        f"--tp 8 {DSPARK} --swa-full-tokens-ratio 0.1 --mem-fraction-static 0.9",
    ),
    "deepseek-v4.1-dspark": Launch(
        "b300",
        latent.DEEPSEEK_V4_1,
        f"--tp 4 --ep-size 4 {DSPARK} --mem-fraction-static 0.8 --cuda-graph-max-bs-decode 64",
    ),
    "ernie-5.5-dspark": Launch(
        "b300",
        latent.ERNIE_5_5_FLASH,
        f"--tp 2 --ep 2 {DSPARK} --moe-runner-backend deep_gemm --context-length 131072 "
        "--max-running-requests 256",
    ),
    "ernie-5.5-mtp": Launch(
        "h100",
        latent.ERNIE_5_5_FLASH_WITH_MTP,
        f"--tp 8 {chain('EAGLE', 2)} --context-length 131072 --max-running-requests 256",
    ),
    "inkling-2-dspark": Launch(
        "b300",
        grouped.INKLING_2,
        f"--tp 4 {DSPARK} --attention-backend fa4 --page-size 128 --max-running-requests 192",
    ),
    "mistral-large-4-dspark": Launch(
        "b300", latent.MISTRAL_LARGE_4, f"--tp 8 {DSPARK} --mem-fraction-static 0.85"
    ),
    "glm-4.6": Launch("h200", grouped.GLM_4_6, f"--tp 8 {MTP}"),
    "glm-5.3-flash": Launch(
        "h200",
        latent.GLM_5_3_FLASH,
        f"--tp 8 --ep-size 8 {chain('EAGLE', 5)} --mem-fraction-static 0.75 "
        "--dsa-prefill-backend tilelang --dsa-decode-backend tilelang "
        "--kv-cache-dtype bfloat16 --moe-runner-backend deep_gemm",
    ),
    "gpt-oss-120b": Launch(
        "h100", grouped.GPT_OSS_120B, f"--tp 8 {EAGLE3}", grouped.GPT_OSS_120B_EAGLE3
    ),
    "kimi-k2.5": Launch(
        "b200",
        latent.KIMI_K2_5,
        f"--tp 8 {EAGLE3} --speculative-draft-attention-backend trtllm_mha",
        latent.KIMI_K2_5_EAGLE3,
    ),
    "kimi-k3.1-dflash": Launch(
        "b300",
        latent.KIMI_K3_1,
        f"--tp 8 {DFLASH} --mem-fraction-static 0.85 --max-running-requests 64 "
        "--enable-linear-replayssm-spec --speculative-draft-attention-backend trtllm_mha",
        block_draft_for(latent.KIMI_K3_1.config["text_config"], block=8),
    ),
    "llama-4-scout": Launch(
        "h100",
        grouped.LLAMA_4_SCOUT,
        f"--tp 8 {EAGLE3} --context-length 65536 --mem-fraction-static 0.75",
        grouped.LLAMA_4_SCOUT_EAGLE3,
    ),
    "mimo-v2-flash-dflash": Launch(
        "b200",
        grouped.MIMO_V2_FLASH,
        f"--tp 4 --ep 4 {DFLASH} --attention-backend fa4 --max-running-requests 64 "
        "--cuda-graph-max-bs-decode 64 --swa-full-tokens-ratio 0.03 --mem-fraction-static 0.6",
        block_draft_for(grouped.MIMO_V2_FLASH.config, block=8),
    ),
    "mimo-v2-flash-mtp": Launch(
        "h200", grouped.MIMO_V2_FLASH, f"--tp 4 {MTP} --attention-backend fa3"
    ),
    "minimax-m3-dflash": Launch(
        "b200",
        grouped.MINIMAX_M3,
        f"--tp 8 {DFLASH} --max-running-requests 128 --cuda-graph-max-bs-decode 128 "
        "--mem-fraction-static 0.8",
        block_draft_for(grouped.MINIMAX_M3.config["text_config"], block=8),
    ),
    "mistral-small-4": Launch(
        "h100", latent.MISTRAL_SMALL_4, f"--tp 2 {MTP}", latent.MISTRAL_SMALL_4_EAGLE
    ),
    "nemotron-30b": Launch(
        "h100",
        grouped.NEMOTRON_30B,
        f"{chain('EAGLE', 5)} --context-length 28672 --attention-backend fa3 "
        "--speculative-draft-attention-backend flashinfer --mamba-ssm-dtype float16 "
        "--mamba-radix-cache-strategy extra_buffer --max-running-requests 16 "
        "--cuda-graph-max-bs-decode 16 --mem-fraction-static 0.85",
    ),
    "qwen3-next": Launch("h100", qwen.QWEN3_NEXT, f"--tp 4 {MTP}"),
    "qwen3.5-397b": Launch("h200", qwen.QWEN3_5_397B, f"--tp 8 {MTP}"),
    "qwen3.6-35b": Launch("h100", qwen.QWEN3_6_35B, MTP),
    "qwen3.8": Launch(
        "b200",
        qwen.QWEN3_8,
        f"--tp 16 {FP8_KV} {MTP} --mamba-ssm-dtype bfloat16 --mem-fraction-static 0.9 "
        "--mamba-radix-cache-strategy extra_buffer --enable-linear-replayssm-spec",
    ),
    "qwen3.8-flash-next": Launch(
        "h200",
        qwen.QWEN3_8_FLASH_NEXT,
        f"--tp 4 {MTP} --mem-fraction-static 0.85 --mamba-ssm-dtype bfloat16 "
        "--max-running-requests 96",
    ),
    "qwen3.8-27b": _QWEN_27B.but(MTP),
    "qwen3.8-27b-replayssm": _QWEN_27B.but(f"{MTP} --enable-linear-replayssm-spec"),
    "qwen3.8-27b-dspark": _QWEN_27B.but(
        f"{DSPARK} --attention-backend flashinfer --speculative-draft-attention-backend flashinfer",
        draft=dspark_for(qwen.QWEN3_27B.config["text_config"]),
    ),
    **PLAIN_LAUNCHES,
}
