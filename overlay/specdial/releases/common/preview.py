"""What a launch comes to, before any weights load. Start-up and `doctor` both read it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from specdial.catalog import features, methods
from specdial.control.settings import STOCK_MAX_BATCH
from specdial.releases.common import lookup_flags
from specdial.runtime.upkeep.choice import Verifier


@dataclass(frozen=True)
class Preview:
    """What a server would get, worked out from its flags and the models' configs."""

    args: Any  # resolved
    worker: str | None
    why: str
    target: Any  # ModelConfig
    draft: Any  # ModelConfig, or None
    backends: list[str]
    costs: list[str]  # what this release loses under speculation, even while off
    server_args: Any = None  # as given, where the release keeps that apart
    graph_sizes: Sequence[int] = ()  # none without graphs
    one_worker: bool = False  # the later generation of SGLang
    verifier: Verifier | None = None  # for a worker that only knows how to verify
    extend_graphs: bool = True  # whether the draft's extend has graphs
    spare_backend: bool = False  # whether each depth has one more backend for the draft
    splits_latent: bool = True  # whether Triton's backend cuts an MLA context into more parts
    stock_cap: int = STOCK_MAX_BATCH  # on requests, without our flags
    # For a hybrid, from the bytes after the weights, the cap and whether our flags are absent: the
    # bytes that its states leave, and the requests that a rank has states for.
    after_states: Callable[[float, int, bool], tuple[float, int]] | None = None
    own_range: bool = False  # whether `auto` chose the full depth
    lookup: bool = False  # whether it guesses from the requests' own text
    why_no_lookup: Callable[[], str | None] = lambda: features.why_not(features.LOOKUP)
    wide_depths: Sequence[int] = ()  # beyond the draft's, for lookup's guesses

    @property
    def method_name(self) -> str:
        """As the status gives it. SGLang takes lookup alone for n-gram."""
        alone = lookup_flags.is_alone(self.args)
        return methods.LOOKUP_ALONE if alone else str(self.args.speculative_algorithm)

    @property
    def widest(self) -> int:
        """The most tokens that a step verifies for a request."""
        return max(self.args.speculative_num_draft_tokens, *(d + 1 for d in (0, *self.wide_depths)))


def as_draft(target: Any) -> Any:
    # A copy, since some releases share one config between all who read a path, and this edits it.
    draft = copy.deepcopy(target)
    draft.is_draft_model = True
    draft._config_draft_model()
    return draft


def draft_config(server_args: Any, args: Any, target: Any) -> Any:
    from sglang.srt.configs.model_config import ModelConfig

    path, method = args.speculative_draft_model_path, methods.find(args.speculative_algorithm)
    if args.speculative_algorithm is None or (method and method.upkeep == methods.TRIE):
        return None
    if path in (None, args.model_path):  # with no path, SGLang's worker loads the target's
        return as_draft(target)
    return ModelConfig.from_server_args(
        server_args,
        model_path=args.speculative_draft_model_path,
        model_revision=args.speculative_draft_model_revision,
        is_draft_model=True,
    )
