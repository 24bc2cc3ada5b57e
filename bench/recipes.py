"""Puts a file of launch recipes through `choose()`: what each would get while off, and why.

A line of the file is a JSON object with `model`, `algorithm`, `flags` (a list) and `features`
(a list, which stands in for the model's config). A server can still fall back when its start-up
checks fail. Run it with the python that scripts/env prints, on 1.0.1.
"""

import argparse
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from specdial.catalog import methods
from specdial.files import json_rows, read_text
from specdial.runtime.upkeep.choice import DECODE, Facts, Verifier, choose

ONE_DEPTH = "ERNIE-5.5"  # as releases/sglang_0_5_23/launch.py refuses it, by its architecture
COMPRESSES = "DeepSeek-V4"  # its config has compress_ratios
OWN_BACKENDS = {ONE_DEPTH: "ernie55"}  # SGLang sets these itself


def read_flags(flags: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--attention-backend", "--decode-attention-backend")
    parser.add_argument("--dcp-size", type=int, default=1)
    parser.add_argument("--pp-size", type=int, default=1)
    for flag in ("linear-replayssm", "two-batch-overlap", "multi-layer-eagle"):
        parser.add_argument(f"--enable-{flag}", action="store_true")
    return parser.parse_known_args(flags)[0]


def facts(recipe: dict[str, Any], method: methods.Method, args: argparse.Namespace) -> Facts:
    sparse = "sparse" in recipe["features"]
    config = SimpleNamespace(num_hidden_layers=1, index_topk=2048 if sparse else None)
    model = SimpleNamespace(hf_config=config, hf_text_config=config)
    own = (name for model, name in OWN_BACKENDS.items() if recipe["model"].startswith(model))
    backend = args.attention_backend or next(own, "dsa" if sparse else "fa3")
    verifier = Verifier(
        backend,
        compresses=recipe["model"].startswith(COMPRESSES),
        ngram_embeddings=False,
        two_batch_overlap=args.enable_two_batch_overlap,
        plan_stream=False,
        host_cursors=args.enable_linear_replayssm,
    )
    return Facts(method, model, model, [backend], shards_slots=args.dcp_size > 1, verifier=verifier)


def outcome(recipe: dict[str, Any]) -> tuple[str, str, str]:
    """The upkeep, the off step, and the reason for anything less than a fill and a decode step."""
    algorithm, args = recipe["algorithm"].split("/")[0], read_flags(recipe["flags"])
    method = methods.find(algorithm)
    if method is None:
        return "refused", "", f"there is no driver for {algorithm}"
    if args.enable_multi_layer_eagle:
        return "refused", "", "there is no driver for --enable-multi-layer-eagle"
    if args.pp_size > 1:
        return "refused", "", "there is no driver for --pp-size above 1"
    if recipe["model"].startswith(ONE_DEPTH) and not method.drafts_a_block:
        return "refused", "", "SGLang builds its draft for one depth"
    choice = choose(facts(recipe, method, args))
    return choice.upkeep, choice.off_step, choice.upkeep_reason or choice.off_step_reason or ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", type=Path)
    parser.add_argument("--era", help="only the recipes that have this value for `era`")
    args = parser.parse_args()
    outcomes = []
    for recipe, _ in json_rows(read_text(args.recipes), args.recipes):
        if args.era in (None, recipe.get("era")):
            found = outcome(recipe)
            print(recipe["model"], recipe.get("cell", ""), *found, sep="\t")
            outcomes.append(found)
    accepted = [(upkeep, step) for upkeep, step, _ in outcomes if upkeep != "refused"]
    free = sum(upkeep != methods.KEPT_WARM and step == DECODE for upkeep, step in accepted)
    print(f"{len(accepted)} of {len(outcomes)} recipes are accepted.")
    print(f"{free} get a true decode step with no pass of the draft.")


if __name__ == "__main__":
    main()
