"""Trains an EAGLE-3 draft on a target's own answers. Run it again to continue after a stop."""

import argparse
import json
import random
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from specdial.errors import SpecdialError
from specdial.files import read_prompts
from specdial.numbers import count_argument
from specdial_dev.prompts import encode_chats
from specdial_dev.smol import TARGET
from specdial_dev.training.answers import ATTENTION, Sample, answer
from specdial_dev.training.fit import fit, new_draft, save

SHARD = 96
LONGEST_PROMPT = 128
WORK_FORMAT = 1


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/train-draft", description=__doc__)
    parser.add_argument("prompts", nargs="+", type=Path, help="text, JSONL or ShareGPT files")
    parser.add_argument("--out", type=Path, required=True, help="folder for the draft")
    parser.add_argument("--work", type=Path, required=True, help="folder for answers and state")
    parser.add_argument("--target", default=TARGET)
    for flag, default, text in (
        ("--samples", 1536, "prompts to answer, shared evenly between the files"),
        ("--answer-tokens", 176, "longest answer"),
        ("--vocabulary", 5120, "tokens that the draft can propose"),
        ("--epochs", 4, "passes over the answers"),
    ):
        described = f"{text} (default {default})"
        parser.add_argument(flag, type=count_argument(1), default=default, help=described)
    return parser.parse_args()


def choose_prompts(files: list[list[str]], tokenizer: Any, count: int) -> list[list[int]]:
    ranked = []
    for texts in files:
        short = [ids for ids in encode_chats(tokenizer, texts) if len(ids) <= LONGEST_PROMPT]
        ranked += list(enumerate(random.Random(0).sample(short, len(short))))
    if not ranked:
        raise SpecdialError(f"Every prompt is over {LONGEST_PROMPT} tokens. Pass shorter ones.")
    # Similar lengths share a batch, which saves padding.
    return sorted((ids for _, ids in sorted(ranked)[:count]), key=len)


def claim(work: Path, settings: dict[str, Any]) -> None:
    """Refuses to continue a run that had other settings."""
    work.mkdir(parents=True, exist_ok=True)
    path = work / "settings.pt"
    settings = {"format": WORK_FORMAT, **settings}
    if path.exists() and torch.load(path) != settings:
        raise SpecdialError(f"{work} holds a run with other prompts or settings. Use a new --work.")
    save(settings, path)


def collect(target: Any, prompts: list[list[int]], limit: int, work: Path) -> list[Sample]:
    samples: list[Sample] = []
    for start in range(0, len(prompts), SHARD):
        path = work / f"answers-{start:06}.pt"
        if not path.exists():
            save(answer(target, prompts[start : start + SHARD], limit), path)
        samples += torch.load(path, mmap=True)
        print(f"answered {len(samples)}/{len(prompts)}", flush=True)
    return [sample for sample in samples if len(sample["tokens"]) > sample["prompt_length"] + 1]


def main() -> None:
    args = parse_arguments()
    files = [read_prompts(path) for path in args.prompts]
    prompts = choose_prompts(files, AutoTokenizer.from_pretrained(args.target), args.samples)
    settings = ("target", "answer_tokens", "vocabulary", "epochs")
    claim(args.work, {"prompts": prompts, **{key: getattr(args, key) for key in settings}})
    target = AutoModelForCausalLM.from_pretrained(
        args.target, dtype=torch.float32, attn_implementation=ATTENTION
    )
    samples = collect(target, prompts, args.answer_tokens, args.work)
    draft = new_draft(target, samples, args.vocabulary)
    fit(draft, samples, args.epochs, args.work / "state.pt")
    config, tensors = draft.checkpoint()
    args.out.mkdir(parents=True, exist_ok=True)
    save_file(tensors, args.out / "model.safetensors")
    (args.out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    print(f"wrote {args.out}")


if __name__ == "__main__":
    try:
        main()
    except SpecdialError as error:
        sys.exit(f"train-draft: {error}")
