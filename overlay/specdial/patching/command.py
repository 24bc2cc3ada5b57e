"""Patch SGLang for specdial. A conflict costs only the feature that its patch is for."""

import argparse
import shlex
import sys
from pathlib import Path

from specdial.catalog.features import FEATURES
from specdial.patching import patcher, transaction
from specdial.patching.fit import Fit
from specdial.patching.tree import Tree, locate


def add_tree_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--python",
        metavar="PATH",
        default=sys.executable,
        help="use the SGLang that this interpreter imports (default: the running one)",
    )
    where.add_argument(
        "--source",
        metavar="DIR",
        type=Path,
        help="use a checkout's root, or the folder that holds sglang/",
    )


def chosen_tree(args: argparse.Namespace) -> Tree:
    return Tree.of_source(args.source) if args.source else Tree.of_python(args.python)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_tree_arguments(parser)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--check", action="store_true", help="exit 0 only if fully applied")
    action.add_argument("--revert", action="store_true", help="take the patches out")
    parser.add_argument("--dry-run", action="store_true", help="say what would change")
    parser.add_argument(
        "--allow-untested",
        action="store_true",
        help="on a nightly, a fork or another release, use the nearest release's patches",
    )


def describe(fit: Fit) -> list[str]:
    """The features of a tree that is not quite a release."""
    present = (feature.label for name, feature in FEATURES.items() if name not in fit.lacking)
    lines = [f"Has: {'; '.join(present)}."]
    lines += [f"Lacks: {FEATURES[name].label} ({why})." for name, why in fit.lacking.items()]
    lines += [f"Warning: {each}. specdial cannot refuse that setting." for each in fit.warnings]
    return [*lines, "Only names were compared. A server's self-check proves each kind of step."]


def run(args: argparse.Namespace) -> int:
    tree = chosen_tree(args)
    with transaction.locked(tree.root):
        if args.revert:
            plan = patcher.plan_revert(tree)
        else:
            plan = patcher.plan_apply(tree, args.allow_untested)
        if args.check and plan.sources:
            print(f"{tree.root} is not fully patched: {', '.join(plan.sources)}.")
            print("Run `specdial apply-patches`.")
            return 1
        if args.check and plan.fit and plan.fit.conflicts:
            print(f"{tree.root} is not fully patched: {', '.join(plan.fit.conflicts)} cannot fit.")
            print("\n".join(describe(plan.fit)))
            return 1
        if not args.check:
            plan.carry_out(args.dry_run)

    if plan.fit is None:
        verb, done = "revert", "has no specdial patches"
    else:
        verb, done = "patch", f"has the patches for SGLang {plan.fit.series.release}"
        done += " (untested on this tree)" * plan.fit.is_untested
    for path in plan.sources:
        print(f"would {verb} {path}" if args.dry_run else f"{verb}ed {path}")
    if not (args.dry_run and plan.sources):
        print(f"{tree.root} {done}.")
    if plan.fit and (plan.fit.is_untested or plan.fit.lost):
        print("\n".join(describe(plan.fit)))
    if not (args.source or args.revert or locate("specdial", args.python)):
        print(
            f"Warning: {args.python} cannot import specdial, so a server with its flags will not "
            f"start there. In specdial's folder, run `{shlex.quote(args.python)} -m pip install .`",
            file=sys.stderr,
        )
    return 0
