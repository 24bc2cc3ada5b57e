"""Check a draft against the installed SGLang. Convert an EAGLE draft, or work on its vocabulary."""

import argparse
import io
import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import numpy as np

from specdial.catalog.supported import LOADERS
from specdial.drafts import convert, report, vocab
from specdial.drafts.check import check
from specdial.drafts.installed import installed
from specdial.drafts.review import SUSPECT, Review, Serving
from specdial.drafts.source import Source, UnreadableError
from specdial.drafts.target import Target
from specdial.drafts.texts import read_texts
from specdial.drafts.tokens import Counted
from specdial.errors import SpecdialError
from specdial.numbers import count_argument
from specdial.patching.tree import Tree
from specdial.quoting import abridged

SOUND, FAULTS, UNREADABLE = 0, 1, 2
DEFAULT_SIZE = 32_000
POOR_COVERAGE = 0.8
DRAFT = "a folder, or a name on the Hub"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        one = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        one.add_argument("--target", required=True, help=f"the model that is served: {DRAFT}")
        one.add_argument("--revision", help="the revision of a draft on the Hub")
        return one

    checking = add("check", "exit 0 if a draft is sound, 1 if it has faults, 2 if it is unreadable")
    converting = add("convert", "write a copy that the installed SGLang loads correctly")
    for one in (checking, converting):
        one.add_argument("draft", metavar="DRAFT", help=DRAFT)
        one.add_argument(
            "--release",
            choices=LOADERS,
            help="judge for this SGLang, patched, in place of the installed one",
        )
        one.add_argument(
            "--context-length", type=count_argument(1), help="the server's --context-length"
        )
    checking.add_argument(
        "--algorithm",
        type=str.upper,
        choices=("EAGLE", "EAGLE3", "NEXTN", "DFLASH", "DSPARK", "FROZEN_KV_MTP"),
        help="the server's --speculative-algorithm",
    )
    converting.add_argument("out", metavar="OUT", type=Path, help="a new folder")
    converting.add_argument(
        "--dismiss",
        action="append",
        default=[],
        metavar="CODE",
        help="a suspect finding that you know to be wrong",
    )
    converting.add_argument(
        "--vocab", type=Path, metavar="FILE", help="cut the head down to these tables"
    )

    counting = add("vocab", "report a draft's coverage of text, or build d2t and t2d from it")
    counting.add_argument("texts", metavar="TEXT", type=Path, nargs="+", help="text, JSON or JSONL")
    counting.add_argument("--draft", help=f"report its coverage: {DRAFT}")
    counting.add_argument(
        "--out", type=Path, metavar="FILE", help="write d2t and t2d, as safetensors"
    )
    counting.add_argument(
        "--size", type=count_argument(1), help=f"tokens to keep (default: {DEFAULT_SIZE})"
    )
    counting.add_argument("--misses", type=count_argument(1), default=10, help="how many to list")
    for one in (checking, counting):
        one.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # tokens and paths may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return {"check": _check, "convert": _convert, "vocab": _vocab}[args.action](args)
    except UnreadableError as error:
        reason = abridged(str(error))
    except ModuleNotFoundError as error:  # status 1 would blame the draft
        reason = (
            f"This needs {error.name}, which SGLang brings. Run it beside SGLang, or install that."
        )
    if getattr(args, "json", False):
        print(json.dumps({"format": report.FORMAT, "ok": False, "unreadable": reason}))
    else:
        print(f"specdial: {reason}", file=sys.stderr)
    return UNREADABLE


def _review(args: argparse.Namespace, algorithm: str | None, dismissed: list[str]) -> Review:
    source, target = Source(args.draft, args.revision), Target.read(args.target)
    try:
        loader = LOADERS.get(args.release) or installed()
    except SpecdialError as error:  # status 1 would blame the draft
        raise UnreadableError(str(error)) from None
    # Only the installed SGLang's source is at hand. No conversion could mend a target's class.
    reads_class = args.action == "check" and args.release is None
    package = Tree.of_python().root if reads_class else None
    serving = Serving(algorithm, args.context_length, package=package)
    return check(source, target, loader, serving, dismissed)


def _check(args: argparse.Namespace) -> int:
    algorithm = "EAGLE" if args.algorithm == "NEXTN" else args.algorithm  # as SGLang resolves it
    review = _review(args, algorithm, [])
    print(json.dumps(report.as_json(review), indent=2) if args.json else report.as_text(review))
    return FAULTS if review.findings else SOUND


def _convert(args: argparse.Namespace) -> int:
    if args.dismiss:
        suspects = [f.code for f in _review(args, None, []).findings if f.severity == SUSPECT]
        if others := [code for code in args.dismiss if code not in suspects]:
            raise SpecdialError(
                f"--dismiss {shlex.quote(others[0])} names no suspect finding of this draft. "
                f"It has {', '.join(suspects) or 'none'}."
            )
    review = _review(args, None, args.dismiss)
    convert.convert(review, args.out, args.vocab and vocab.read_tables(args.vocab))
    print(f"Wrote {args.out} from {report.heading(review)}, for {review.sglang}.")
    for finding in review.findings:
        label = "assumed" if finding.severity == SUSPECT else "mended"
        print(f"{label:8}{finding.code}: {finding.problem}")
    for note in review.notes:
        print(f"{'note':8}{note}")
    flags = shlex.join(convert.server_flags(review, args.out))
    print(f"Serve it with:\n  python -m sglang.launch_server {flags}")
    return SOUND


def _vocab(args: argparse.Namespace) -> int:
    if not (args.draft or args.out or args.size):
        raise SpecdialError("Give --draft to report its coverage, or --out to build d2t and t2d.")
    if args.out and os.path.lexists(args.out):
        raise SpecdialError(f"{args.out} already exists. Name a new file, or remove that one.")
    target, texts = Target.read(args.target), [t for path in args.texts for t in read_texts(path)]
    if target.vocabulary is None:
        raise SpecdialError(f"The config of {target.name} has no vocab_size. Add it.")
    kept = {"draft": _draft_ids(args, target)} if args.draft else {}
    text = Counted(args.target, target.vocabulary, texts)
    if args.out or args.size:
        size = args.size or min(DEFAULT_SIZE, target.vocabulary)
        kept["built"] = vocab.most_frequent(text, size)
    if args.out:
        vocab.write_tables(args.out, kept["built"], target.vocabulary)

    result: dict[str, Any] = {"format": report.FORMAT, "tokens": int(text.counts.sum())}
    result["distinct"] = int(np.count_nonzero(text.counts))
    result |= {name: vocab.coverage(text, ids, args.misses) for name, ids in kept.items()}
    print(json.dumps(result, indent=2) if args.json else _vocab_text(result, args.out))
    return SOUND


def _draft_ids(args: argparse.Namespace, target: Target) -> Any:
    """As its producer meant them, which no release has a say in."""
    newest = [*LOADERS.values()][-1]
    review = check(Source(args.draft, args.revision), target, newest, Serving())
    if review.ids is None:
        lines = [f"The vocabulary of {args.draft} cannot be told."]
        lines += [report.describe(f) for f in review.findings if not f.repairable]
        raise SpecdialError("\n".join(lines))
    return review.ids


def _vocab_text(result: dict[str, Any], out: Path | None) -> str:
    lines = ["The text has {tokens:,} tokens, {distinct:,} of them distinct.".format(**result)]
    for name, whose in (("draft", "The draft's"), ("built", "The most frequent")):
        if part := result.get(name):
            lines.append("{} {size:,} tokens cover {coverage:.1%} of it.".format(whose, **part))
            if name == "draft" and part["coverage"] < POOR_COVERAGE:
                ceiling = 1 / max(1 - part["coverage"], 1e-9)
                lines.append(
                    f"That is poor. Each miss ends a run, so even perfect guesses would give an "
                    f"accept length of about {ceiling:.1f}. Use a draft trained on such text."
                )
            lines += ["Most frequent misses:"] * bool(part["misses"])
            lines += ["  {count:>9,}  id {id:<7} {token}".format(**miss) for miss in part["misses"]]
    if (built := result.get("built")) and result["distinct"] < built["size"]:
        lines.append("The text has too few distinct tokens, so the lowest ids make up the rest.")
    return "\n".join([*lines, f"Wrote d2t and t2d to {out}."] if out else lines)
