"""Gives each running server a threshold, auto, a schedule, off or on, and reads it back.

A router's URL stands for all its workers. It exits with 1 if any server was not changed. The
others keep their change.
"""

import argparse
import sys

from specdial.numbers import count_argument
from specdial.operating import replicas, values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "value",
        metavar="VALUE",
        help="a threshold such as 8, auto, 4:3,16:1, off, or on (as far as graphs reach)",
    )
    parser.add_argument(
        "--resume",
        type=count_argument(0),
        metavar="M",
        help="once off, resume at M requests or fewer (default: the threshold)",
    )
    replicas.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    wanted = values.parse(args.value, args.resume)
    answers = replicas.Servers(args).ask(lambda replica: replica.change(wanted))
    if args.json:
        print(replicas.as_json(answers))
    else:
        for answer in answers:
            if answer.ranks:
                before, now = replicas.one_line(answer.before), values.describe(answer.ranks[0])
                now = f"on, up to {now} requests" if wanted == values.ON else now
                print(f"{answer.url}: {before} -> {now}", flush=True)
            elif not answer.error:
                print(f"{answer.url}: not changed: a prefill server without specdial", flush=True)
    for line in replicas.failures(answers):
        print(line, file=sys.stderr)
    return 0 if replicas.went_well(answers) else 1
