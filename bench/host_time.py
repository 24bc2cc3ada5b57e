"""Host time that specdial's own code adds to a step, and the fill's torch operations.

A real scheduler serves a model on the CPU. A clock in it charges each moment to specdial, to the
fill or to SGLang. The model is as small as can be, since a GPU's work does not pass through the
host's caches. Run it with the python that scripts/env prints.
"""

import argparse
import functools
import itertools
import multiprocessing
import runpy
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MethodType
from typing import Any

from specdial import wrapping
from specdial.numbers import count_argument
from specdial.operating.client import greedy
from specdial.tools.server import CPU_ENVIRONMENT, CPU_FLAGS, Server

CASES = [(8, 128), (64, 128), (256, 128), (64, 1280)]  # requests and context
MODES = {"off": 0, "on": 256, "auto": "auto"}
SIZES = {
    **{"hidden_size": 16, "intermediate_size": 16, "head_dim": 4},
    **{"num_attention_heads": 1, "num_key_value_heads": 1},
}
COLUMNS = (*MODES, "inputs", "fill")
STEPS, KEY = 200, "host-time"
NOT_OURS = ("sglang", "inputs", "fill", "scan", "control")  # every other account is ours
# What an off step calls in SGLang's place, and a plain server calls too.
SGLANGS = {
    "managers.tp_worker.TpModelWorker": ["forward_batch_generation"],
    "managers.schedule_batch.ScheduleBatch": ["prepare_for_decode", "get_model_worker_batch"],
    "managers.overlap_utils.FutureMap": ["publish"],
}
# What makes an off step's input tensors, in place of SGLang's code that makes a verify's.
INPUTS = {
    "sglang_0_5_23.driver.BaseDriver": ["_lengths"],
    "sglang_0_5_23.decode.Decoder": ["_prepare", "_finish"],
    "sglang_0_5_9.drivers.WithoutOverlap": ["_prepare"],
    "sglang_0_5_9.drivers.V2Driver": ["_prepare"],
}
# These count as specdial's too. They run on few steps, so --by-hook shows them apart.
RARE = {
    "control.auto.Planner": ["learn", "plan"],
    "releases.sglang_0_5_23.draft.Draft": ["resume"],
    "releases.sglang_0_5_9.draft.Draft": ["resume"],
}


class Ledger:
    def __init__(self) -> None:
        self.account, self.since, self.cpu_since = "sglang", time.perf_counter(), 0.0
        self.step: list[tuple[str, float]] = []  # stretches: an account, and its seconds
        self.steps: list[tuple[int, list[tuple[str, float]]]] = []
        self.operations: Counter[str] = Counter()

    def charged(self, account: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """The clock stands still while the books are kept.

        A stretch counts for no more than the thread's CPU time, which leaves out other programs'
        turns on the core. That alone would be too slow a clock, since it needs a system call.
        """
        wall, cpu = time.perf_counter, time.thread_time

        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            now = wall()
            before = self.account
            self.close(now, cpu(), account)
            self.since = wall()
            result = function(*args, **kwargs)
            now = wall()
            self.close(now, cpu(), before)
            self.since = wall()
            return result

        return run

    def close(self, now: float, cpu_now: float, next_account: str) -> None:
        self.step.append((self.account, min(now - self.since, cpu_now - self.cpu_since)))
        self.account, self.cpu_since = next_account, cpu_now

    def next_step(self, stock: Any, attachment: Any, batch: Any, *rest: Any) -> Any:
        self.step = []
        self.steps.append((len(batch.reqs) * batch.forward_mode.is_decode(), self.step))
        return stock(attachment, batch, *rest)

    def report(self, stock: Any, switch: Any) -> Any:
        steps, self.steps = self.steps, []
        return {**stock(switch), "steps": steps, "operations": self.operations}

    def count_once(self, stock: Any, filling: Any, *args: Any) -> Any:
        if self.operations or not self.steps:
            return stock(filling, *args)
        from torch.utils._python_dispatch import TorchDispatchMode

        counts = self.operations

        class Counting(TorchDispatchMode):
            def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kw: Any = None) -> Any:
                counts["views" if op.is_view else "others"] += 1
                return op(*args, **(kw or {}))

        with Counting():
            return stock(filling, *args)


def serve() -> None:
    """SGLang's launcher, with the clock. Its schedulers are forked, so that they have it too."""
    ledger, wrap = Ledger(), wrapping.wrap

    def timed_wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        ours = "cpu" not in getattr(wrapper, "__module__", "").split(".")
        if ours:
            original = getattr(owner, name)
            stock = ledger.charged("sglang", original)
            if isinstance(original, MethodType | functools.partial):  # `wrap` must see it as bound
                stock = functools.wraps(original)(functools.partial(stock))
            setattr(owner, name, stock)
        wrap(owner, name, wrapper)
        if ours:
            setattr(owner, name, ledger.charged(name, getattr(owner, name)))

    def spare(module: Any, name: str, methods: list[str], account: str | None) -> None:
        owner = getattr(module, name)
        for method in methods:
            if account == "sglang" and not hasattr(owner, method):  # a release has some of them
                continue
            setattr(owner, method, ledger.charged(account or method, getattr(owner, method)))

    wrapping.wrap = timed_wrap
    from specdial.control.switch import Switch
    from specdial.runtime.lookup import scan
    from specdial.runtime.upkeep.ways import Filling

    for package, account, classes in (
        ("sglang.srt", "sglang", SGLANGS),
        ("specdial.releases", "inputs", INPUTS),
        ("specdial", None, RARE),
    ):
        for path, methods in classes.items():
            module, _, name = f"{package}.{path}".rpartition(".")
            hook = functools.partial(spare, name=name, methods=methods, account=account)
            wrapping.on_import(module)(hook)

    def watch_steps(module: Any) -> None:
        wrap(module.Scheduler, "run_batch", ledger.next_step)
        # The control is a hook with no code in it, so it is charged for the clock alone.
        for account in ("sglang", "control"):
            spare(module, "Scheduler", ["update_running_batch"], account)

    wrapping.on_import("sglang.srt.managers.scheduler")(watch_steps)
    wrapping.replace(scan, splice=ledger.charged("scan", scan.splice))  # A GPU runs two kernels.
    wrap(Switch, "status", ledger.report)
    wrap(Filling, "write", ledger.count_once)
    wrapping.replace(Filling, write=ledger.charged("fill", Filling.write))
    multiprocessing.set_start_method("fork")
    wrapping.replace(multiprocessing, set_start_method=lambda *_, **__: None)
    runpy.run_module("sglang.launch_server", run_name="__main__")


def one_round(server: Server, requests: int, context: int, mode: str) -> dict[str, float]:
    """Microseconds a step, by account. They are means, since `auto` plans on few of the steps."""
    server.set(speculative_disable_batch_threshold=MODES[mode])
    server.status()
    server.generate([[3 + n % 100 for n in range(context)]] * requests, greedy(STEPS))
    steps = [step for running, step in server.status()["steps"][2:] if running == requests]
    stretches = [stretch for step in steps for stretch in step]
    means: dict[str, float] = defaultdict(float)
    for account, seconds in stretches:
        means[account] += 1e6 * seconds / len(steps)
    counts = Counter(account for account, _ in stretches)
    means["control"] *= sum(hooks(counts).values()) / counts["control"]  # as many as specdial has
    return means


def hooks(means: Mapping[str, float]) -> dict[str, float]:
    return {account: mean for account, mean in means.items() if account not in NOT_OURS}


def cell(rounds: list[float]) -> str:
    return f"{statistics.median(rounds):.0f} ({min(rounds):.0f}-{max(rounds):.0f})".rjust(15)


def measure(server: Server, args: argparse.Namespace) -> None:
    print("{release}, {worker}. Microseconds a step:".format(**server.status()))
    print(f"{'requests':>8} {'context':>8}", *(f"{name:>15}" for name in COLUMNS))
    for requests, context in args.case or CASES:
        server.generate([[3 + n % 100 for n in range(context)]], greedy(1))
        figures: dict[str, list[float]] = {name: [] for name in COLUMNS}
        clock: dict[str, list[float]] = {mode: [] for mode in MODES}
        for _, mode in itertools.product(range(args.rounds), MODES):
            means = one_round(server, requests, context, mode)
            figures[mode].append(sum(hooks(means).values()))
            clock[mode].append(means["control"])
            if mode == "off":
                figures["inputs"].append(means["inputs"])
                figures["fill"].append(means["fill"])
            if args.by_hook:
                print(f"{mode}:", *(f"{name} {mean:.0f}" for name, mean in hooks(means).items()))
        print(f"{requests:8} {context:8}", *map(cell, figures.values()))
        print("of it, the clock:", *map(cell, clock.values()), flush=True)
    counts = server.status()["operations"]
    print("The fill: {others} torch operations, and {views} views.".format(**counts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, count = parser.add_argument, count_argument(1)
    add("--no-overlap", action="store_true", help="picks v1 where there is one")
    add("--lookup", action="store_true", help="guesses from each request's own text too")
    add("--case", nargs=2, type=count, action="append", metavar=("REQUESTS", "CONTEXT"))
    add("--rounds", type=count, default=3, help="prints their median and range (default 3)")
    add("--by-hook", action="store_true", help="also prints each round, by SGLang's method")
    args = parser.parse_args()
    if any(requests > 256 or context > 1800 for requests, context in args.case or ()):
        parser.error("--case takes up to 256 requests, and a context of up to 1800 tokens.")
    from specdial.tools.gpucheck import tiny
    from specdial_dev import smol

    with tempfile.TemporaryDirectory() as folder:
        both: dict[str, Any] = {
            **SIZES,
            "max_position_embeddings": 2048,
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
        }
        target = tiny.write_target(Path(folder, "target"), num_hidden_layers=4, **both)
        flags = [*CPU_FLAGS, *smol.CHAIN, "--model-path", target, "--dtype", "float32"]
        flags += ["--speculative-draft-model-path", tiny.write_draft(Path(folder, "draft"), **both)]
        flags += ["--speculative-disable-batch-threshold", 256, "--max-running-requests", 256]
        flags += ["--max-total-tokens", 120_000, "--admin-api-key", KEY]
        flags += ["--load-format", "dummy", "--speculative-skip-draft-check"]
        variables = {**CPU_ENVIRONMENT, "SGLANG_ENABLE_SPEC_V2": str(not args.no_overlap)}
        flags += ["--disable-overlap-schedule"] * args.no_overlap
        flags += ["--speculative-lookup", "on"] * args.lookup
        with Server(flags, variables, launcher=(sys.executable, __file__)) as server:
            server.key = KEY
            server.wait()
            measure(server, args)


if __name__ == "__main__":
    serve() if "--model-path" in sys.argv else main()
