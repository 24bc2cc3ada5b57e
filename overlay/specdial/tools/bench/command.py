"""Compare ways of serving, in paired bursts, and say which flag to use.

Any other arguments are your server's flags. Or give --url, to measure a running server.
"""

import argparse
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

from specdial.errors import SpecdialError
from specdial.numbers import count_argument, number_or_nan
from specdial.quoting import shown
from specdial.tools.bench import variants
from specdial.tools.bench.advice import ENOUGH_PAIRS
from specdial.tools.bench.plan import PARTS, USUAL_PARTS

TAKES_SERVER_FLAGS = True
LOADS = [1, 2, 4, 8, 16, 32, 64]
TOO_LARGE = 10**6  # no run needs a count or a time this large, so it is a typing error


def _at_least(least: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if least <= (number := number_or_nan(text)) < TOO_LARGE:
            return number
        raise argparse.ArgumentTypeError(
            f"expected a number from {least} to below {TOO_LARGE:,}, not {shown(text)}"
        )

    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = count_argument(1, below=TOO_LARGE)
    amount = _at_least(0)
    seconds = _at_least(0.01)

    def add(name: str, text: str, default: Any = None, **options: Any) -> None:
        usual = " ".join(map(str, default)) if isinstance(default, list) else default
        text += "" if default is None else f" (default: {usual})"
        parser.add_argument(name, help=text, default=default, **options)

    add("--prompts", "files of prompts or logged requests", type=Path, nargs="+", metavar="FILE")
    add("--sample", "prompts to draw, in equal shares from the files", 128, type=count)
    add("--url", "measure this running server's own setting and others, by changing it live")
    add("--api-key", "that server's key; or set SPECDIAL_API_KEY")
    add("--admin-api-key", "that server's admin key; or set SPECDIAL_ADMIN_API_KEY")
    names = f"the ways of serving to compare: {', '.join(variants.NAMES)}"
    add("--variants", names, nargs="+", choices=variants.NAMES, metavar="NAME")
    usual_parts = f"{' '.join(USUAL_PARTS)}; none beside --rate or --arrivals"
    parts = (
        "what to run: sweep holds each of --loads, cached does so with cached prompts, trace and "
        "timeline change between two loads, hover keeps crossing the threshold, resume checks the "
        "draft after speculation was off, and cross-check uses SGLang's own load generator "
        f"(default: {usual_parts})"
    )
    add("--parts", parts, nargs="+", choices=PARTS, metavar="PART")
    add("--loads", "the numbers of requests at once", LOADS, type=count, nargs="+", metavar="N")
    ends = "the two loads of the changing load (default: the least and most of --loads)"
    add("--trace", ends, type=count, nargs=2, metavar=("QUIET", "BUSY"))
    rates = {"type": _at_least(0.001), "nargs": "+"}
    add("--rate", "Poisson arrivals, in requests a second", metavar="R", **rates)
    replay = "replay these times and lengths, in Azure's or Mooncake's format"
    add("--arrivals", replay, type=Path, metavar="FILE")
    add(
        "--rate-scale",
        "replay --arrivals this many times as fast (default: 1)",
        metavar="X",
        **rates,
    )
    add("--arrival-seconds", "how long a round of --rate or --arrivals lasts", 30, type=seconds)
    add("--pairs", "how many times each measurement is repeated", ENOUGH_PAIRS, type=count)
    add("--seconds", "about how long a burst lasts at the smallest load", 6, type=seconds)
    add("--trace-seconds", "how long each load of --trace lasts", 6, type=seconds)
    add("--answers", "answers for each client in a burst (default: as fit --seconds)", type=count)
    add("--warm-up", "seconds in which auto and adaptive learn first", 30, type=amount)
    add("--tokens", "the most tokens in an answer", 256, type=count)
    add("--ignore-eos", "every answer runs to that limit", action="store_true")
    add("--temperature", "for the requests that set no temperature", 0, type=amount)
    add(
        "--cold", "flush the prefix cache before each burst, as is the default", action="store_true"
    )
    own_shape = "start auto without the flags that shape the draft, so that it picks its own depths"
    add("--auto-defaults", own_shape, action="store_true")
    add("--in-turn", "never run two servers at once", action="store_true")
    together = "on a CPU: run the servers at once on one core, and count their processor time"
    add("--side-by-side", together, action="store_true")
    add("--out", "the JSON result (default: a new file named by the time)", type=Path)
    add("--plot", "a PNG, SVG or PDF file (default: beside the result)", type=Path)
    add("--report", "print an earlier result, and measure nothing", type=Path, metavar="FILE")


def run(args: argparse.Namespace) -> int:
    needed = ["psutil", "scipy"] if args.report else ["psutil", "scipy", "transformers"]
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        raise SpecdialError(f"bench needs {', '.join(missing)}. Install specdial[bench].")
    from specdial.tools.bench import measuring

    return measuring.run(args)
