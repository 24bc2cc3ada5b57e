"""`specdial bench --side-by-side` on the demo's model, as docs/benchmarks.md runs it.

Any other arguments go to `specdial bench`, and override those. Run it with the python that
scripts/env prints. It keeps to the last core that it may use, so `taskset -c N` chooses one.
"""

import argparse
import functools
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

from specdial import cli
from specdial.tools.bench import fleet
from specdial.tools.server import Server
from specdial_dev import smol

SETTINGS = """
    --side-by-side --sample 64 --tokens 96 --answers 1 --loads 1 2 8 32 64 --trace 2 32
    --trace-seconds 10 --warm-up 90 --device cpu --dtype float32 --max-total-tokens 16384
    --speculative-disable-batch-threshold 4
"""
LAUNCHER = (sys.executable, Path(__file__).with_name("forked_server.py"))
DRAFT_PATH = "--speculative-draft-model-path"


def draft_flags(args: argparse.Namespace, folder: Path) -> list[str]:
    if args.dflash:
        draft = smol.write_random_dflash(folder)
        return ["--speculative-algorithm", "DFLASH", DRAFT_PATH, str(draft)]
    if args.useless_draft:
        return [*smol.CHAIN, DRAFT_PATH, str(smol.write_useless_draft(folder))]
    return smol.CHAIN


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("prompts", nargs="+", help="text, JSONL or ShareGPT files; put them first")
    parser.add_argument("--no-overlap", action="store_true", help="on every server; picks v1")
    drafts = parser.add_mutually_exclusive_group()
    drafts.add_argument("--useless-draft", action="store_true", help="one that guesses wrong")
    drafts.add_argument(
        "--dflash", action="store_true", help="a DFlash draft of random weights, to measure off"
    )
    args, others = parser.parse_known_args()
    os.environ["SGLANG_ENABLE_SPEC_V2"] = str(not args.no_overlap)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    own = ["--prompts", *args.prompts, "--model-path", str(smol.fetch()), *SETTINGS.split()]
    own += ["--disable-overlap-schedule"] * args.no_overlap
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(fleet, "Server", functools.partial(Server, launcher=LAUNCHER)),
    ):
        return cli.main(["bench", *own, *draft_flags(args, Path(folder)), *others])


if __name__ == "__main__":
    sys.exit(main())
