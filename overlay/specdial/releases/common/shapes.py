"""The sizes that decide a server's memory, from its arguments and the models' configs."""

import math
from typing import Any

from specdial.catalog import methods
from specdial.releases.common import launch, lora_memory
from specdial.releases.common.preview import Preview
from specdial.runtime.graphs.backend_memory import FLASH_ATTENTION, OURS_ON_CPU, Model, power_of_two
from specdial.runtime.graphs.memory import Setup
from specdial.runtime.upkeep.choice import DECODE, Choice, Extend

MOST_LATENT_SPLITS = 256  # for MLA, Triton's backend takes one for each core, or each 32 tokens
MOST_BLOCK_LAYERS = 8  # a block draft inside its target's checkpoint has the target's config
STATES_IN_FLIGHT = 5  # that the first overlapping worker keeps for a request
CONVOLVED = 3  # the earlier tokens that a hybrid's convolution reads
PACKED_QUERY_BYTES = 128 * 512 * 2  # of a token in DeepSeek-V4's mega backend


def setup(preview: Preview, choice: Choice) -> Setup:
    args, method = preview.args, methods.named(preview.args.speculative_algorithm)
    backends = launch.decode_backend(args), launch.verify_backend(args)
    draft = None
    if preview.draft is not None:
        own = args.speculative_draft_attention_backend
        draft = _model(preview, preview.draft, own or backends[0], own or backends[1])
    decodes_off = choice.off_step == DECODE
    # Where an off step cannot decode, steps may overlap on two streams or in two halves. And the
    # memory saver releases some tables, which it would not do with ours.
    shares_tables = preview.one_worker and decodes_off and not args.enable_memory_saver
    logit_bytes = preview.target.vocab_size * preview.target.dtype.itemsize
    return Setup(
        _model(preview, preview.target, *backends),
        draft,
        topk=args.speculative_eagle_topk or 1,
        taps=_taps(preview),
        request_bytes=_request_bytes(preview),
        draft_logit_bytes=logit_bytes // launch.attention_tp_size(args),
        drafts_a_block=method.drafts_a_block,
        decodes_off=decodes_off,
        kept_warm=choice.extend is not Extend.NONE,
        shares_kv=choice.upkeep == methods.SHARED,
        extend_graphs=preview.extend_graphs,
        spare_backend=preview.spare_backend,
        one_worker=preview.one_worker,
        lower_depths=args.disaggregation_mode != "prefill",
        shares_tables=shares_tables,
        pads=not args.disable_cuda_graph_padding,
        draft_probabilities=getattr(args, "speculative_use_rejection_sampling", False),
        lora=lora_memory.of(args, preview.target),
        draft_layers=draft_layers(args),
        front_tokens=_front_tokens(preview),
        on_gpu=args.device != "cpu",
    )


def draft_layers(args: Any) -> int:
    """Of multi-layer EAGLE, and otherwise 0."""
    return int(args.speculative_num_steps) if launch.is_layered(args) else 0


def _front_tokens(preview: Preview) -> int:
    """On a hybrid, a layered draft redoes the rows that had guesses, and a convolution's window."""
    layers = draft_layers(preview.args)
    return layers - 1 + CONVOLVED if layers > 1 and preview.after_states else 0


def _request_bytes(preview: Preview) -> int:
    """Of the buffers that some models and flags keep for each request of the cap."""
    args, target = preview.args, preview.target
    width = preview.widest
    tables = getattr(target, "use_ngram_embedding", False) + (
        getattr(args, "kv_canary", "none") != "none"
    )
    needed = tables * target.context_len * 4
    if getattr(args, "speculative_use_rejection_sampling", False):  # the draft's probabilities
        needed += target.vocab_size * 4 * max(draft_layers(args), 1)
    needed += _front_tokens(preview) * target.hidden_size * target.dtype.itemsize
    if preview.spare_backend:  # that worker keeps a state for each chunk of a prefill
        chunk = args.chunked_prefill_size
        chunks = math.ceil(target.context_len / chunk) if chunk > 0 else 0
        needed += (chunks + STATES_IN_FLIGHT) * target.hidden_size * target.dtype.itemsize
    if getattr(args, "enable_return_indexer_topk", False):
        needed += (
            width * target.num_hidden_layers * getattr(target.hf_text_config, "index_topk", 0) * 4
        )
    if launch.verify_backend(args) == "dsv4" and args.disaggregation_mode == "decode":
        needed += width * PACKED_QUERY_BYTES
    return int(needed)


def _taps(preview: Preview) -> int:
    method = methods.named(preview.args.speculative_algorithm)
    if not method.drafts_a_block:
        return method.taps
    from sglang.srt.speculative.dflash_utils import parse_dflash_draft_config

    listed = parse_dflash_draft_config(draft_hf_config=preview.draft.hf_config).target_layer_ids
    return len(listed) if listed else layers(preview, preview.draft)


def _model(preview: Preview, config: Any, decode_backend: str, verify_backend: str) -> Model:
    args, latent = preview.args, launch.has_latent_attention(config)
    context = preview.target.context_len
    branches = (args.speculative_num_steps or 1) * (args.speculative_eagle_topk or 1)
    ahead = 2 * max(branches, preview.widest)
    if preview.one_worker:  # its tables have room for the tokens that are allocated ahead
        context += 4 + ahead + (args.page_size or 1)
    elif verify_backend in (*OURS_ON_CPU, *FLASH_ATTENTION, "trtllm_mha"):  # here only these do
        context += 4 + ahead
    splits = args.triton_attention_num_kv_splits
    if latent and preview.splits_latent:
        splits = max(splits, min(MOST_LATENT_SPLITS, power_of_two(context / 32)))
    if args.triton_attention_split_tile_size:
        splits = math.ceil(context / args.triton_attention_split_tile_size)
    heads = max(config.num_attention_heads // launch.attention_tp_size(args), 1)
    query_width = config.kv_lora_rank + config.qk_rope_head_dim if latent else 0
    return Model(
        context=context,
        vocabulary=config.vocab_size,
        state_bytes=config.hidden_size * config.dtype.itemsize,
        layers=layers(preview, config),
        heads=heads,
        query_bytes=heads * query_width * config.dtype.itemsize,
        page_size=args.page_size or 1,
        value_width=config.kv_lora_rank if latent else config.v_head_dim,
        latent=latent,
        window=window(config),
        kv_splits=splits,
        decode_backend=decode_backend,
        verify_backend=verify_backend,
    )


def layers(preview: Preview, config: Any) -> int:
    method = methods.named(preview.args.speculative_algorithm)
    if config is preview.draft and method.drafts_a_block:
        return min(int(config.num_hidden_layers), MOST_BLOCK_LAYERS)
    if config is preview.draft and method.upkeep == methods.FILL:
        return 1  # an MTP draft has the target's config
    return int(config.num_hidden_layers)


def window(config: Any) -> int:
    text = config.hf_text_config
    if config.is_hybrid_swa or "sliding_attention" in (getattr(text, "layer_types", None) or ()):
        return int(getattr(text, "sliding_window", None) or config.context_len)
    return 0
