"""Say what a server with these flags would get, without loading a model.

Any other arguments are the server's flags, or its whole command. With none, only the installation
is checked. Exits 0 if the server would start, 1 if not, and 2 if that could not be checked.
"""

import argparse
import json

from specdial.tools.doctor import checks, gpus, text

TAKES_SERVER_FLAGS = True
EXIT_CODES = {True: 0, False: 1, None: 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--gpu",
        type=str.lower,
        choices=gpus.GPUS,
        metavar="NAME",
        help=f"plan for this GPU, in place of this machine's: {', '.join(gpus.GPUS)}",
    )


def run(args: argparse.Namespace) -> int:
    report = checks.check(args.server_flags, args.gpu)
    print(json.dumps(report, indent=2) if args.json else text.of(report, bool(args.server_flags)))
    return EXIT_CODES[report["ok"]]
