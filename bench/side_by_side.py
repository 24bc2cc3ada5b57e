"""Off over plain, and on over always on, on a machine whose speed wanders. CPU, float32.

The servers run at the same time on one core, which the kernel deals out in slices of milliseconds,
so a slow spell hits them alike. The figure is tokens for each second of a server's processor time.
Run it with the python that scripts/env prints.
"""

import argparse
import contextlib
import itertools
import os
import sys
import time
from pathlib import Path

import psutil

from specdial.bench.command import sample_prompts
from specdial.bench.summary import ratio
from specdial.bench.traffic import Traffic, now
from specdial.errors import SpecdialError
from specdial.harness import smol
from specdial.harness.client import greedy
from specdial.harness.prompts import encode_chats
from specdial.harness.server import Server

THRESHOLD, PROMPTS, WINDOWS = 4, 12, 10
LOADS = (1, 2, 8, 32, 64)
COMMON = ("--max-running-requests", max(LOADS), "--max-total-tokens", 10240)
SERVERS = {
    "ours": (*smol.CHAIN, "--speculative-disable-batch-threshold", THRESHOLD),
    "always": smol.CHAIN,
    "plain": (),
    "control": (),
}


def processor_seconds(server: Server) -> float:
    parent = psutil.Process(server.pid)
    return float(sum(sum(each.cpu_times()[:2]) for each in (parent, *parent.children(True))))


def windows(
    servers: list[Server], prompts: list[list[int]], load: int, seconds: float
) -> list[list[dict[str, float]]]:
    """Each server's rate in consecutive windows of one steady load."""
    with contextlib.ExitStack() as stack:
        sampling = greedy(320 // load + 64)
        traffics = [
            stack.enter_context(Traffic(server, server, itertools.cycle(prompts), sampling))
            for server in servers
        ]
        for traffic in traffics:
            traffic.replacing = True
            traffic.add(load)
        for traffic in traffics:
            traffic.wait_steps(2)
        marks = [(now(), list(map(processor_seconds, servers)))]
        for _ in range(WINDOWS):
            time.sleep(seconds)
            marks.append((now(), list(map(processor_seconds, servers))))
        for traffic in traffics:  # the last window's step has to end under the same load
            traffic.wait_steps(1)
    return [
        [
            {
                "round": index,
                "rate": sum(stream.tokens(start, end) for stream in traffic.streams)
                / (after[column] - before[column]),
            }
            for index, ((start, before), (end, after)) in enumerate(itertools.pairwise(marks))
        ]
        for column, traffic in enumerate(traffics)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, nargs="+", help="text, JSONL or ShareGPT files")
    parser.add_argument("--no-overlap", action="store_true", help="on every server; picks v1")
    parser.add_argument("--seconds", type=float, default=2, help="of a window")
    args = parser.parse_args()
    if not 0.5 <= args.seconds <= 60:
        parser.error("give --seconds from 0.5 to 60")
    texts = sample_prompts(args.prompts, PROMPTS)
    prompts = encode_chats(smol.tokenizer(), texts)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(smol.serve(*COMMON, *flags, overlap=not args.no_overlap))
            for name, flags in SERVERS.items()
        }
        for server in servers.values():
            server.wait()
        for server in servers.values():
            server.generate(prompts, greedy(2))
        print("SGLang {release}, {worker}".format(**servers["ours"].status()))
        for load in LOADS:
            base, *others = (
                ("always", "ours") if load <= THRESHOLD else ("plain", "ours", "control")
            )
            chosen = [servers[name] for name in (base, *others)]
            below, *above = windows(chosen, prompts, load, args.seconds)
            for name, rates in zip(others, above, strict=True):
                found = ratio(rates, below) or {}
                figures = "{:.3f} ({:.3f} to {:.3f})".format(found["ratio"], *found["interval"])
                print(f"{load:3} requests, {name} over {base}: {figures}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except SpecdialError as error:
        sys.exit(str(error))
