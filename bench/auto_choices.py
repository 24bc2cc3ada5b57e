"""What `auto` picks on a real server, beside the rate of each fixed depth on it. CPU, float32.

Run it with the python that scripts/env prints, on an otherwise idle machine.
"""

import argparse
import itertools
import secrets
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from specdial.errors import SpecdialError
from specdial.files import read_prompts
from specdial.operating.client import Client
from specdial_dev import smol
from specdial_dev.prompts import encode_chats

CHOICES: dict[str, dict[str, object]] = {
    "auto": {"speculative_disable_batch_threshold": "auto"},
    "off": {"speculative_disable_batch_threshold": 0},
    "always on": {"speculative_batch_schedule": "inf:3"},
}


def compare(server: Client, prompts: Iterator[list[int]], requests: int, rounds: int) -> str:
    tokens = max(96 // requests, 24)
    server.set(**CHOICES["auto"])
    for _ in range(3):
        server.rate(list(itertools.islice(prompts, requests)), tokens)
    rates: dict[str, list[float]] = {name: [] for name in CHOICES}
    on = steps = 0
    for _ in range(rounds):
        batch = list(itertools.islice(prompts, requests))
        for name, choice in CHOICES.items():
            server.set(**choice)
            before = server.status()
            rates[name].append(server.rate(batch, tokens))
            if name == "auto":
                after = server.status()
                added = [after[key] - before[key] for key in ("speculative_steps", "plain_steps")]
                on, steps = on + added[0], steps + sum(added)
    means = {name: statistics.geometric_mean(values) for name, values in rates.items()}
    auto, always = (means[name] / means["off"] for name in ("auto", "always on"))
    return (
        f"{requests} requests: auto speculated on {on} of {steps} steps; over off, auto is "
        f"{auto:.2f}x and always on {always:.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="a text, JSONL or ShareGPT file")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 24])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--useless-draft", action="store_true", help="one that never guesses right")
    args = parser.parse_args()
    if min(*args.requests, args.rounds) < 1:
        parser.error("give at least 1 request and 1 round")
    texts = read_prompts(args.prompts)
    prompts = itertools.cycle(encode_chats(smol.tokenizer(), texts))
    key = secrets.token_hex()  # 1.0.1 takes no live change without one
    with tempfile.TemporaryDirectory() as folder:
        draft = smol.write_useless_draft(Path(folder)) if args.useless_draft else smol.DRAFT
        flags = ["--speculative-draft-model-path", draft, "--speculative-disable-batch-threshold"]
        with smol.serve(*smol.CHAIN, *flags, "auto", "--admin-api-key", key) as server:
            server.key = key
            server.wait()
            for requests in args.requests:
                print(compare(server, prompts, requests, args.rounds), flush=True)


if __name__ == "__main__":
    try:
        main()
    except SpecdialError as error:
        sys.exit(str(error))
