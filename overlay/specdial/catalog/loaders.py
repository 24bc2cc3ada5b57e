"""What each release makes of a draft checkpoint. Plain facts, so SGLang is not imported."""

from dataclasses import dataclass

LLAMA3, LATENT3 = "LlamaForCausalLMEagle3", "Eagle3DeepseekV2ForCausalLM"
LLAMA1, QWEN1 = "LlamaForCausalLMEagle", "Qwen2ForCausalLMEagle"
OTHER_CLASSES = ("MistralForCausalLMEagle", "MistralLarge3ForCausalLMEagle")
# SGLang's classes for drafts that are not EAGLE, each with the first release that has it.
DENSE_BLOCKS = {
    "DFlashDraftModel": "0.5.12",
    "DFlash2DraftModel": "0.5.19",
    "DFlash2BeamDraftModel": "0.5.23",
    "MiniMaxDFlash2DraftModel": "0.5.23",
    "DFlash2DominoDraftModel": "1.0.1",
    "DSparkDraftModel": "0.5.19",
    "Qwen3DSparkModel": "0.5.19",
    "LingDSparkModel": "0.5.19",
    "Lfm2DSparkDraftModel": "0.5.19",
}
OTHER_DRAFTS = {
    **DENSE_BLOCKS,
    "DFlashLagunaForCausalLM": "0.5.19",
    "MuseGlimmerAssistantModel": "0.5.19",
    "GigaChat4DFlash2DraftModel": "1.0.1",
    "DSparkMiniMaxDraftModel": "0.5.23",
    "DeepseekV4ForCausalLMDSpark": "0.5.19",
    "Ernie5_5_MoeForCausalLMDSpark": "1.0.1",
    "LingV3ForCausalLMDSparkMLA": "1.0.1",
    "MistralLarge4DSparkModel": "1.0.1",
    "Gemma4AssistantForCausalLM": "0.5.12",
    "Gemma4UnifiedAssistantForCausalLM": "0.5.19",
}

PATCH = "fix-draft-flags.patch"
QK_NORM, OWN_EMBEDDING = "draft_qk_norm", "draft_own_embedding"  # keys that only the patch reads
EAGLE31_FLAGS = frozenset({"fc_norm", "norm_output"})
PATCHED_FLAGS = EAGLE31_FLAGS | {
    "norm_before_residual",
    "norm_before_fc",
    "attention_bias",
    QK_NORM,
    OWN_EMBEDDING,
}

LONGER_CONTEXT = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
CONTEXT_KEYS = (
    "max_sequence_length",
    "seq_length",
    "max_seq_len",
    "model_max_length",
    "max_position_embeddings",
)
# With the keys that each one needs.
ROTARY_TYPES = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor", "original_max_position_embeddings"),
    "deepseek_yarn": ("factor", "original_max_position_embeddings"),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "longrope": ("short_factor", "long_factor", "original_max_position_embeddings"),
}
_RENAMES = {
    "midlayer": "layers.0",
    "aux_norm_low": "fc_norm.0",
    "aux_norm_mid": "fc_norm.1",
    "aux_norm_high": "fc_norm.2",
}
DEEPSEEK = ("DeepseekV2", "DeepseekV3", "KimiK25", "GlmMoeDsa", "MistralLarge")


@dataclass(frozen=True)
class Loader:
    release: str
    # From 0.5.12 on: both layer names, several layers, any number of taps, MLA drafts,
    # transformers 5, and --speculative-draft-window-size.
    general: bool = True
    stock_flags: frozenset[str] = EAGLE31_FLAGS | {"norm_before_fc"}
    latent_flags: frozenset[str] = EAGLE31_FLAGS  # of the MLA class, which is not patched
    guesses_taps: bool = True  # for DeepSeek and gpt-oss targets
    # Targets that can be tapped after their last layer, by the start of their class's name.
    last_tap: tuple[str, ...] = ("Gemma", "GptOss", "MiniMaxM3")
    graphs_fit_taps: bool = True  # or they are sized for three
    patched: bool = True

    def honours(self, architecture: str, flag: str) -> bool:
        if architecture == LATENT3:
            return flag in self.latent_flags
        return flag in (PATCHED_FLAGS if self.patched else self.stock_flags)

    def loads(self, architecture: str, stored: str, canonical: str) -> bool:
        """Whether a tensor of this name reaches its parameter."""
        if canonical == "d2t":
            return True
        if architecture == LATENT3:
            return stored.replace("midlayer", "layers.0") == canonical
        if architecture != LLAMA3:
            return stored == canonical
        if not canonical.startswith("lm_head."):
            stored = stored.removeprefix("model.")
        if not self.general:
            return stored == canonical.replace("layers.0.", "midlayer.")
        for old, new in _RENAMES.items():
            stored = stored.replace(old, new)
        return stored == canonical

    def tapped(self, target_class: str, layers: int, ids: list[int]) -> list[int]:
        """The boundaries that a target captures for these nested ids."""
        as_given = self.guesses_taps and (
            (target_class.startswith((*DEEPSEEK, "Glm4MoeLite")) and ids[0] != 1)
            or (target_class.startswith("GptOss") and max(ids) == layers)
        )
        return sorted(ids if as_given else (index + 1 for index in ids))


def default_taps(layers: int) -> list[int]:
    return sorted([2, layers // 2, layers - 3])
