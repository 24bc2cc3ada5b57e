"""The families of SGLang's recipes that specdial accepts, and the launches that stand for each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    launches: str  # a pattern of their names
    differs: str = ""  # how the counted model differs from the published one


QUARTER = "a quarter of its experts in bfloat16 stands for all of them in four bits"
ASSUMED_DRAFT = "its draft's shape is assumed"
FAMILIES = {
    "DeepSeek-R1": Family("deepseek-v3-b200"),
    "DeepSeek-V3": Family("deepseek-v3-[dh]*"),
    "DeepSeek-V3.2": Family("deepseek-v3.2"),
    "DeepSeek-V4": Family("deepseek-v4-flash*", "Flash only, not Pro"),
    "DeepSeek-V4.1": Family("deepseek-v4.1-dspark", "without n-gram tables or vision tower"),
    "ERNIE-5.5-Flash": Family("ernie-5.5-*", "experts in FP8"),
    "Gemma-4": Family("gemma-4-31b*", "without its vision tower"),
    "GLM-4.6": Family("glm-4.6"),
    "GLM-5": Family("glm-5"),
    "GLM-5.1": Family("glm-5", "GLM-5's shape"),
    "GLM-5.3": Family("glm-5-dp", "GLM-5's shape"),
    "GLM-5.3-Flash": Family("glm-5.3-flash"),
    "gpt-oss": Family("gpt-oss-120b", f"experts in bfloat16, and {ASSUMED_DRAFT}"),
    "Inkling-2-Small": Family("inkling-2-dspark", f"{QUARTER}, and {ASSUMED_DRAFT}"),
    "Kimi-K2.5": Family("kimi-k2.5", "in FP8"),
    "Kimi-K3.1-Pro": Family("kimi-k3.1-dflash", f"{QUARTER}, and {ASSUMED_DRAFT}"),
    "Llama-4-Scout": Family("llama-4-scout", ASSUMED_DRAFT),
    "MiMo-V2-Flash": Family("mimo-v2-flash-mtp"),
    "MiMo-V2.6": Family("mimo-v2-flash-dflash", f"MiMo-V2-Flash's shape, and {ASSUMED_DRAFT}"),
    "MiniMax-M3.1-Flash": Family(
        "minimax-m3-dflash", f"MiniMax-M3's shape in bfloat16, and {ASSUMED_DRAFT}"
    ),
    "Mistral-Large-4": Family(
        "mistral-large-4-dspark", f"no layers share KV, no vision tower, and {ASSUMED_DRAFT}"
    ),
    "Mistral-Small-4": Family("mistral-small-4", f"no vision tower, and {ASSUMED_DRAFT}"),
    "Nemotron-3.5-Lightning": Family("nemotron-30b", "Nemotron-3-Nano's shape, in bfloat16"),
    "Qwen3-Next": Family("qwen3-next"),
    "Qwen3.5": Family("qwen3.5-397b"),
    "Qwen3.6": Family("qwen3.6-35b", "in FP8"),
    "Qwen3.8": Family("qwen3.8", "an assumed shape of the same size"),
    "Qwen3.8-27B": Family("qwen3.8-27b*", "Qwen3.5-27B's shape, and an assumed DSpark draft"),
    "Qwen3.8-Flash-Next": Family("qwen3.8-flash-next", "without its n-gram table"),
}
# Families that are accepted and that cannot be counted, each with the reason.
UNCOUNTED = {}
