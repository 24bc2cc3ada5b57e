"""Puts a file of launch recipes through `doctor --gpu`, with `auto` added to each.

A line of the file is a JSON object with `model`, `flags` (a list) and `cell`, whose first word is
the GPU. Most configs are those of the family's counted launch. A server can still fall back when
its start-up checks fail. Run it with the python that scripts/env prints, on 1.0.1.
"""

import argparse
import collections
import fnmatch
import importlib
import itertools
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from specdial.catalog import methods
from specdial.files import json_rows, read_text
from specdial.runtime.upkeep.choice import DECODE
from specdial.tools.doctor import checks, gpus

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
counting = importlib.import_module("support.counting")
shapes = importlib.import_module("support.counting.models.base")
grouped = importlib.import_module("support.counting.models.grouped")
latent = importlib.import_module("support.counting.models.latent")

Recipe = dict[str, Any]
ALGORITHM, DRAFT = "--speculative-algorithm", "--speculative-draft-model-path"
ITSELF = "MODEL"  # as a recipe names a draft that is in the model's checkpoint
OLD_DP, OLD_KERNEL = "--enable-dp-attention", "--monokernel-backend"
SAME_CHIP = {"gb300": "b300", "rtx6000": "rtx-pro-6000"}
# The model and the draft, where a recipe needs a checkpoint that no counted launch has.
OWN_CONFIGS = {
    ("ERNIE-5.5-Flash", "DSPARK"): (latent.ERNIE_5_5_FLASH_IN_FP4, None),
    ("MiniMax-M3.1-Flash", "DSPARK"): (grouped.MINIMAX_M3, grouped.MINIMAX_M3_DSPARK),
}
ACCEPTED, REFUSED, UNCHECKED = "accepted", "refused", "unchecked"


class Outcome(NamedTuple):
    verdict: str
    note: str = ""
    upkeep: str = ""
    off_step: str = ""


def value(flags: list[str], name: str) -> str | None:
    return dict(itertools.pairwise(flags)).get(name)


def respelt(flags: list[str]) -> list[str]:
    """Some recipes have flags that SGLang 1.0 has renamed."""
    words = list(flags)
    if value(words, OLD_KERNEL) == "msa":
        place = words.index(OLD_KERNEL)
        words[place : place + 2] = ["--enable-nvidia-megakernel"]
    if OLD_DP not in words:
        return words
    return ["--attn-dp-size" if word == "--dp" else word for word in words if word != OLD_DP]


def method_of(flags: list[str]) -> str:
    return str(value(flags, ALGORITHM)).replace("NEXTN", "EAGLE")


def gpu_of(recipe: Recipe) -> str:
    name = str(recipe["cell"].split()[0])
    return SAME_CHIP.get(name, name)


def configs(recipe: Recipe) -> tuple[Any, Any] | None:
    """The model's and the draft's. A block draft that no launch has is given the usual shape."""
    flags, family = recipe["flags"], counting.FAMILIES.get(recipe["model"])
    if family is None:
        return None
    method = method_of(flags)
    if own := OWN_CONFIGS.get((recipe["model"], method)):
        return own
    names = fnmatch.filter(counting.LAUNCHES, family.launches)
    launches = [counting.LAUNCHES[name] for name in names]
    alike = next((each for each in launches if method_of(each.flags.split()) == method), None)
    model = (alike or launches[0]).model
    if value(flags, DRAFT) in (None, ITSELF):
        return (model, None) if alike else None
    if alike:
        return model, alike.draft
    text = model.config.get("text_config", model.config)
    if method == "DSPARK":
        return model, shapes.dspark_for(text)
    return model, shapes.block_draft_for(text, block=8)


def doctor(flags: list[str], gpu: str) -> dict[str, Any]:
    report = checks.new_report() | {"release": "1.0.1"}
    checks.check_launch(report, flags, gpu)
    return report


def in_fork(flags: list[str], gpu: str) -> dict[str, Any]:
    """A process can resolve SGLang's arguments only once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(doctor, flags, gpu).result()


def outcome(recipe: Recipe, gpu: str, folder: Path) -> Outcome:
    flags, found = respelt(recipe["flags"]), configs(recipe)
    obstacle = None if found else "no counted launch has its config"
    if gpu != gpu_of(recipe):
        obstacle = f"doctor has no {gpu_of(recipe)}"
    model = draft = str(folder / "absent")  # doctor then checks specdial's own rules
    if found and not obstacle:
        model = found[0].write(folder / "target")
        # SGLang looks for a DSpark draft that the flags do not name in the model's folder.
        place = folder / "draft" if DRAFT in flags else Path(model, "dspark")
        draft = found[1].write(place) if found[1] else model
    if DRAFT in flags:
        flags[flags.index(DRAFT) + 1] = draft
    flags += ["--model-path", model, "--load-format", "dummy"]
    report = in_fork([*flags, *counting.AUTO.split()], gpu)
    reasons = [*report["refused"], *report["unchecked"]]
    if not reasons:
        note = report["draft_upkeep_reason"] or ""
        return Outcome(ACCEPTED, note, report["draft_upkeep"], report["off_step"])
    if ours := [reason for reason in reasons if "specdial cannot" in reason]:
        return Outcome(REFUSED, ours[0])
    if obstacle or report["unchecked"]:
        return Outcome(UNCHECKED, obstacle or reasons[0])
    if stock := in_fork(flags, gpu)["refused"]:
        return Outcome(UNCHECKED, f"SGLang refuses this config without specdial too: {stock[0]}")
    return Outcome(REFUSED, reasons[0])


def on_one_gpu(gpu: str, recipes: list[Recipe]) -> list[Outcome]:
    """In a new process, since SGLang reads the device while it is imported."""
    gpus.pretend(gpu)
    gpus.pretend = gpus.named  # doctor would do it again
    importlib.import_module("specdial.releases.sglang_0_5_23.launch")
    importlib.import_module("sglang.srt.models.registry").ModelRegistry.get_supported_archs()
    outcomes = []
    for recipe in recipes:
        with tempfile.TemporaryDirectory() as folder:
            outcomes.append(outcome(recipe, gpu, Path(folder)))
        print(recipe["model"], recipe["cell"], *outcomes[-1], sep="\t", flush=True)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", type=Path)
    parser.add_argument("--era", help="only the recipes that have this value for `era`")
    args = parser.parse_args()
    by_gpu = collections.defaultdict(list)
    for recipe, _ in json_rows(read_text(args.recipes), args.recipes):
        if args.era in (None, recipe.get("era")):
            known = gpu_of(recipe) in gpus.GPUS
            by_gpu[gpu_of(recipe) if known else checks.ASSUMED_GPU].append(recipe)
    outcomes: list[Outcome] = []
    for gpu, recipes in by_gpu.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            outcomes += pool.submit(on_one_gpu, gpu, recipes).result()
    counts = collections.Counter(each.verdict for each in outcomes)
    free = sum(each.off_step == DECODE and each.upkeep != methods.KEPT_WARM for each in outcomes)
    print(f"{counts[ACCEPTED]} of {len(outcomes)} recipes are accepted.")
    print(f"{free} of those get a true decode step with no pass of the draft.")
    print(f"{counts[REFUSED]} are refused, and {counts[UNCHECKED]} could not be checked.")


if __name__ == "__main__":
    main()
