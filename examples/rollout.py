"""The rollouts of an RL loop: no speculation for the bulk of each, and speculation for its tail.

A rollout starts with every prompt at once, which fills the device, and ends with a few long
answers, which leave it idle. Between two rollouts the engine gives up the device to the trainer,
and then gets the target's new weights as tensors.

On a GPU:  python examples/rollout.py --target TARGET --draft DRAFT --checkpoint TRAINED
On a CPU:  SPECDIAL_CPU=1 "$(scripts/env)" examples/rollout.py
"""

import argparse
import os
from pathlib import Path

import sglang
from torch import Tensor
from transformers import AutoModelForCausalLM, logging

import specdial

TAIL = 2  # requests. `specdial bench` finds this number, or "auto" finds it while it runs.
PROMPTS = [f"A box holds {n} pens. How many pens are in {n + 3} boxes?" for n in range(2, 10)]
# Real answers end at very different lengths. These limits make sure of that.
LENGTHS = [12] * (len(PROMPTS) - TAIL) + [48] * TAIL
BUCKET = 64  # tensors in one update, so that few are in flight at once


def roll_out(engine: sglang.Engine, title: str) -> list[str]:
    before = specdial.get_status(engine)
    sampling = [
        {"temperature": 0.7, "max_new_tokens": length, "ignore_eos": True} for length in LENGTHS
    ]
    replies = engine.generate(PROMPTS, sampling)
    after = specdial.get_status(engine)
    off, on, verified, accepted = (
        after[name] - before[name]
        for name in ("plain_steps", "speculative_steps", "verified_requests", "accepted_tokens")
    )
    length = 1 + accepted / max(verified, 1)
    print(f"{title}: {off} steps off, {on} steps on, accept length {length:.2f}", flush=True)
    return [reply["text"] for reply in replies]


def train(checkpoint: str) -> list[tuple[str, Tensor]]:
    """A trainer would learn from the answers here, with the device to itself."""
    logging.disable_progress_bar()  # Its lock would outlive the engine, and end in a traceback.
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="auto")
    return [(name, weight.detach()) for name, weight in model.named_parameters()]


def require(outcome: tuple[bool, str]) -> None:
    succeeded, message = outcome
    if not succeeded:
        raise SystemExit(f"The weights were not updated: {message}")


def update(engine: sglang.Engine, weights: list[tuple[str, Tensor]]) -> None:
    """Released weights are lost, so this must send all of the target's."""
    in_a_session = hasattr(engine, "begin_weight_update")  # Older releases have no sessions.
    if in_a_session:
        require(engine.begin_weight_update())
    for start in range(0, len(weights), BUCKET):
        # The release has emptied the cache already.
        bucket = weights[start : start + BUCKET]
        require(engine.update_weights_from_tensor(bucket, flush_cache=False))
    if in_a_session:
        require(engine.end_weight_update())
    print("The weights were updated.", flush=True)


def main() -> None:
    shipped = Path(__file__).resolve().parents[1] / "models" / "smollm2-135m-eagle3"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", default=str(shipped), help="EAGLE, EAGLE-3 or a smaller model")
    parser.add_argument("--checkpoint", help="the target after training (default: the same again)")
    args = parser.parse_args()

    on_cpu = {"device": "cpu", "dtype": "float32"} if os.getenv("SPECDIAL_CPU") == "1" else {}
    engine = sglang.Engine(
        model_path=args.target,
        speculative_config={"model": args.draft, "num_speculative_tokens": 3},
        speculative_disable_batch_threshold=0,  # off, until set_policy says otherwise
        enable_memory_saver=True,
        sleep_on_idle=True,
        **on_cpu,
    )
    try:
        # The switch comes in the middle of the long answers, as soon as only they are left.
        specdial.set_policy(engine, TAIL)
        roll_out(engine, "Rollout 1")

        engine.release_memory_occupation()
        weights = train(args.checkpoint or args.target)
        # The KV cache comes back last, which leaves room for the trainer's copy of the weights.
        engine.resume_memory_occupation(tags=["weights"])
        update(engine, weights)
        engine.resume_memory_occupation(tags=["kv_cache", "cuda_graph"])

        # The draft has kept its weights, and the setting has stayed. If the accept length falls
        # towards 1, train the draft too, or set 0.
        roll_out(engine, "Rollout 2")
    finally:
        engine.shutdown()


if __name__ == "__main__":  # SGLang's processes import this file again
    main()
