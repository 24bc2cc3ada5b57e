"""Compares `auto` and its lookup with each of SGLang's own modes, by kind of text and by load.

All servers answer the same prompts. On a GPU they take turns. On a CPU they run at the same time on
one core, and each is timed by its own processor clock. Answers end at EOS, and every round starts
from an empty cache and an empty trie. Before each row, the servers that learn answer other prompts
of its kind, at its load. Run it with a patched SGLang's python. Other flags go to the servers.
"""

import argparse
import itertools
import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from transformers import AutoTokenizer

from specdial.numbers import count_argument
from specdial.tools.bench import core
from specdial.tools.server import CPU_ENVIRONMENT, CPU_FLAGS, Server
from specdial_dev import smol
from specdial_dev.prompts import encode_chats

FORKED = (sys.executable, Path(__file__).with_name("forked_server.py"))
TEXTS = ("edits", "gsm8k", "humaneval", "mt_bench")
REPORTED = 56  # The first prompts of each file are reported. `auto` warms up on the others.
TOKENS = 128  # of an answer, at most
# For each load: the requests at once, and the prompts that they answer, in turn.
LOADS = {
    "1": [(1, 4)],
    "8": [(8, 12)],
    "32": [(32, 32)],
    "changing": [(2, 4), (32, 32), (2, 4)],
    "rising": [(1, 3), (2, 4), (32, 32)],
}

AUTO = ["--speculative-disable-batch-threshold", "auto"]
EAGLE = ["--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", smol.DRAFT]
NGRAM = ["--speculative-algorithm", "NGRAM", "--speculative-ngram-capacity", 1_000_000]
SERVERS: dict[str, list[object]] = {
    "plain": [],
    "control": [],
    "eagle": [*smol.CHAIN],
    "adaptive": [*smol.CHAIN, "--speculative-adaptive"],
    **{f"ngram-{n}": [*NGRAM, "--speculative-num-draft-tokens", n] for n in (2, 4, 8, 12, 16)},
    "auto": [*EAGLE, *AUTO],
    "no-lookup": [*EAGLE, *AUTO, "--speculative-lookup", "off"],
    "no-draft": [*AUTO],
}
LEARNING = ("adaptive", "auto", "no-lookup", "no-draft")
EVERY_ROW = ["plain", "adaptive", "auto", "no-draft"]
Prompt = list[int]


class Timed(NamedTuple):
    server: Server
    clock: Callable[[], float]

    def answer(self, prompt: Prompt) -> int:
        sampling = {"temperature": 0, "max_new_tokens": TOKENS}
        return len(self.server.generate([prompt], sampling)[0]["output_ids"])

    def run(self, phases: list[tuple[int, list[Prompt]]]) -> tuple[int, float]:
        """The tokens that it generated, and its seconds."""
        self.server.flush_cache()
        started, tokens = self.clock(), 0
        for requests, prompts in phases:
            with ThreadPoolExecutor(requests) as clients:
                tokens += sum(clients.map(self.answer, prompts))
        return tokens, self.clock() - started


def read_prompts(folder: Path, model: Path) -> dict[str, list[Prompt]]:
    def first_turns(name: str) -> list[str]:
        lines = (folder / f"{name}.jsonl").read_text().splitlines()
        turns = [json.loads(line)["turns"][0] for line in lines]
        if len(turns) <= REPORTED:
            sys.exit(
                f"{name}.jsonl needs more than {REPORTED} prompts, to leave some for a warm-up."
            )
        return [turns[index * 11 % len(turns)] for index in range(len(turns))]  # It mixes topics.

    tokenizer = AutoTokenizer.from_pretrained(model)
    return {name: encode_chats(tokenizer, first_turns(name)) for name in TEXTS}


def stream(prompts: dict[str, list[Prompt]], text: str, part: slice) -> Iterator[Prompt]:
    """`mixed` has an edit and a maths problem in turn."""
    kinds = [prompts[name][part] for name in (TEXTS[:2] if text == "mixed" else [text])]
    return itertools.cycle(itertools.chain.from_iterable(zip(*kinds, strict=True)))


class Fleet(dict[str, Timed]):
    def __init__(self, args: argparse.Namespace, flags: list[str]) -> None:
        self.on_gpu = args.device == "cuda"
        self.flags = ["--model-path", args.model, "--max-total-tokens", 12288, *flags]
        self.launcher = (sys.executable, "-m", args.launcher)
        self.turns = itertools.count()

    def become(self, names: list[str]) -> None:
        """On a CPU each takes 3 GB, so only the current row's are kept."""
        for name in self.keys() - names:
            self.pop(name).server.stop()
        for name in names:
            if name not in self:
                self[name] = self._start([*self.flags, *SERVERS[name]])
        for timed in self.values():
            timed.server.wait()

    def _start(self, flags: list[object]) -> Timed:
        if self.on_gpu:
            return Timed(Server([*flags, "--sleep-on-idle"], {}, self.launcher), time.perf_counter)
        server = Server([*CPU_FLAGS, "--dtype", "float32", *flags], CPU_ENVIRONMENT, FORKED)
        server.wait()
        return Timed(server, core.share(server.pid))

    def round(
        self, servers: Iterable[str], load: str, prompts: Iterator[Prompt]
    ) -> dict[str, tuple[int, float]]:
        phases = [(size, list(itertools.islice(prompts, count))) for size, count in LOADS[load]]
        names = deque(servers)
        names.rotate(next(self.turns))
        with ThreadPoolExecutor(1 if self.on_gpu else len(self)) as pool:
            results = pool.map(lambda name: self[name].run(phases), names)
            return dict(zip(names, results, strict=True))


def measure(fleet: Fleet, args: argparse.Namespace) -> None:
    prompts, rows = read_prompts(args.prompts, args.model), []
    for text, load, rounds, *more in (row.split(":") for row in args.rows):
        fleet.become([*args.servers, *more])
        # A GPU's kernels are compiled at first use, so there every server needs the warm-up.
        cold = [name for name in fleet if name in LEARNING or fleet.on_gpu]
        held_out = stream(prompts, text, slice(REPORTED, None))
        for _ in range(args.warm_up):
            fleet.round(cold, load, held_out)
        fresh = stream(prompts, text, slice(REPORTED))
        results = [fleet.round(fleet, load, fresh) for _ in range(int(rounds))]
        rows.append({"text": text, "load": load, "rounds": results})
        args.out.write_text(json.dumps({"format": 1, "rows": rows}) + "\n")
        rates = {
            name: sum(each[name][0] for each in results) / sum(each[name][1] for each in results)
            for name in fleet
        }
        ratios = (f"{name} {rate / rates['plain']:.3f}" for name, rate in rates.items())
        print(text, load, "over plain:", *ratios, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("prompts", type=Path, help=f"a folder with {', '.join(f'{n}.jsonl' for n in TEXTS)}")
    add("rows", nargs="+", metavar="TEXT:LOAD:ROUNDS[:SERVER...]", help="with servers of its own")
    add("--servers", nargs="+", choices=SERVERS, default=EVERY_ROW, help="of every row")
    add("--warm-up", type=count_argument(0), default=1, help="rounds before each row (default 1)")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--launcher", default="sglang.launch_server", help="the module that starts a GPU's server")
    add("--model", type=Path, help=f"a folder with {smol.TARGET} (default: it is fetched)")
    add("--core", type=count_argument(0), default=max(os.sched_getaffinity(0)))
    add("--out", type=Path, default=Path("lookup.json"), help="gets each round's tokens and time")
    args, flags = parser.parse_known_args()
    args.model = args.model or smol.fetch()
    if args.device == "cpu":
        os.sched_setaffinity(0, {args.core})
    fleet = Fleet(args, flags)
    try:
        measure(fleet, args)
    finally:
        fleet.become([])


if __name__ == "__main__":
    main()
