"""The `specdial` command."""

import argparse
import importlib.util
import sys
from typing import NoReturn

import specdial
from specdial.errors import SpecdialError
from specdial.quoting import abridged

# Each module has `add_arguments(parser)` and `run(args)`. Only the chosen one is imported, so
# that apply-patches needs nothing but the standard library.
COMMANDS = {
    "apply-patches": ("specdial.patching.command", "patch SGLang, check it, or revert it"),
    "doctor": ("specdial.tools.doctor.command", "say what a server with these flags would get"),
    "status": ("specdial.operating.status", "show what running servers do, and the time saved"),
    "set": ("specdial.operating.change", "give running servers a threshold, auto or a schedule"),
    "draft": ("specdial.drafts.command", "check a draft, convert it, or see its vocabulary"),
    "gpu-check": ("specdial.tools.gpucheck.command", "check specdial on this machine's GPU"),
    "bench": ("specdial.tools.bench.command", "compare ways of serving, and say which flag to use"),
    "simulate": (
        "specdial.tools.simulation.command",
        "try auto and fixed thresholds on cost models of GPUs",
    ),
    "drift": ("specdial.patching.drift", "say which features work on which SGLang"),
    "refresh-patches": ("specdial_dev.patching.refresh", "regenerate the patches, in a clone"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(abridged(message))


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    overview = argparse.ArgumentParser(prog="specdial")
    overview.add_argument("--version", action="version", version=f"specdial {specdial.__version__}")
    commands = overview.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = overview.parse_args(argv[:1]).command

    package = COMMANDS[name][0].partition(".")[0]
    if importlib.util.find_spec(package) is None:
        overview.exit(1, f"specdial: {name} needs a clone of specdial. In one: pip install -e .\n")
    module = importlib.import_module(COMMANDS[name][0])
    parser = _Parser(f"specdial {name}", description=module.__doc__, allow_abbrev=False)
    module.add_arguments(parser)
    try:
        if hasattr(module, "TAKES_SERVER_FLAGS"):
            args, rest = parser.parse_known_args(argv[1:])
            args.server_flags = rest
        else:
            args = parser.parse_args(argv[1:])
        return int(module.run(args))
    except SpecdialError as error:
        print(abridged(f"specdial: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
