"""Generates text with sglang.Engine. It speculates for one prompt, and not for six at once.

On a GPU:  python examples/offline.py --target TARGET --draft DRAFT
On a CPU:  SPECDIAL_CPU=1 "$(scripts/env)" examples/offline.py
"""

import argparse
import os
from pathlib import Path

import sglang

QUESTIONS = [f"A box holds {n} pens. How many pens are in {n + 3} boxes?" for n in range(2, 9)]


def answer(engine: sglang.Engine, questions: list[str], before: dict) -> dict:
    """Prints the answers and the steps since the status `before`. Returns the status now."""
    chat = engine.tokenizer_manager.tokenizer.apply_chat_template
    prompts = [
        chat([{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True)
        for text in questions
    ]
    replies = engine.generate(prompts, {"temperature": 0, "max_new_tokens": 32})
    for question, reply in zip(questions, replies, strict=True):
        print(f"\nQ: {question}\nA: {reply['text']}")
    now = engine.get_server_info()["internal_states"][0]["specdial"]
    on, off = (now[name] - before.get(name, 0) for name in ("speculative_steps", "plain_steps"))
    print(f"\n{on} steps with speculation, {off} without", flush=True)
    return now


def main() -> None:
    shipped = Path(__file__).resolve().parents[1] / "models" / "smollm2-135m-eagle3"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", default=str(shipped), help="EAGLE, EAGLE-3 or a smaller model")
    args = parser.parse_args()

    on_cpu = {"device": "cpu", "dtype": "float32"} if os.getenv("SPECDIAL_CPU") == "1" else {}
    engine = sglang.Engine(
        model_path=args.target,
        speculative_config={
            "model": args.draft,
            "num_speculative_tokens": 3,
            "disable_by_batch_size": 4,
        },
        sleep_on_idle=True,
        **on_cpu,
    )
    try:
        status = answer(engine, QUESTIONS[:1], {})
        answer(engine, QUESTIONS[1:], status)
    finally:
        engine.shutdown()


if __name__ == "__main__":  # SGLang's processes import this file again
    main()
