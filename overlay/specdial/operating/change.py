"""Gives each running server a threshold, auto or a schedule, and reads it back.

It exits with 1 if any server was not changed. The others keep their change.
"""

import argparse
import sys

from specdial.numbers import count_argument
from specdial.operating import replicas, values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "value", metavar="VALUE", help="a threshold such as 8 (0 is off), auto, or 4:3,16:1"
    )
    parser.add_argument(
        "--resume",
        type=count_argument(0),
        metavar="M",
        help="once off, resume at M requests or fewer (default: the threshold)",
    )
    replicas.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    settings = values.parse(args.value, args.resume)
    answers = replicas.ask_all(replicas.named(args), lambda replica: replica.change(settings))
    if args.json:
        print(replicas.as_json(answers))
    else:
        for answer in answers:
            if not answer.error:
                before = replicas.one_line(answer.before)
                print(f"{answer.url}: {before} -> {values.label(settings)}", flush=True)
    failed = replicas.failures(answers)
    for line in failed:
        print(line, file=sys.stderr)
    return 1 if failed else 0
