"""Throughput with speculation switched off, over a separate plain server's. CPU, float32.

Run it with the python that scripts/env prints, on an otherwise idle machine.
"""

import argparse
import itertools
import math
import statistics
import sys
from pathlib import Path

from scipy import stats

from specdial.errors import SpecdialError
from specdial.harness import smol
from specdial.harness.prompts import encode_chats, read_prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="a text, JSONL or ShareGPT file")
    parser.add_argument("--no-overlap", action="store_true", help="on both servers; picks v1")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--pairs", type=int, default=10)
    args = parser.parse_args()
    if min(args.requests, args.tokens, args.pairs - 1) < 1:
        parser.error("give at least 1 request, 1 token and 2 pairs")
    texts = read_prompts(args.prompts)
    prompts = itertools.cycle(encode_chats(smol.tokenizer(), texts))

    flags = [*smol.CHAIN, "--speculative-disable-batch-threshold", 0]
    overlap, logs = not args.no_overlap, []
    with smol.serve(*flags, overlap=overlap) as off, smol.serve(overlap=overlap) as plain:
        for server in (off, plain):
            server.wait()
        for server in (off, plain):
            server.rate(list(itertools.islice(prompts, args.requests)), 4)
        for pair in range(args.pairs):
            batch = list(itertools.islice(prompts, args.requests))
            order = (off, plain) if pair % 2 else (plain, off)
            rate = {server: server.rate(batch, args.tokens) for server in order}
            logs.append(math.log(rate[off] / rate[plain]))
            print(
                f"pair {pair + 1}: off {rate[off]:.1f} tok/s, plain {rate[plain]:.1f}", flush=True
            )
        status = off.status()

    mean = statistics.mean(logs)
    low, high = map(math.exp, stats.t.interval(0.95, len(logs) - 1, mean, stats.sem(logs)))
    print(
        "SGLang {release}, {worker}: {plain_steps} off steps, {draft_forwards} draft passes".format(
            **status
        )
    )
    print(f"off over plain: {math.exp(mean):.3f}x (95% interval {low:.3f} to {high:.3f})")


if __name__ == "__main__":
    try:
        main()
    except SpecdialError as error:
        sys.exit(str(error))
