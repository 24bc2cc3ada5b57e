"""Runs gpu-check with the SGLang in this archive. Any other flags go to the servers."""

import argparse
import sys

from specdial import version
from specdial.errors import SpecdialError
from specdial.tools.gpucheck import command
from specdial.tools.gpucheck.plan import ALGORITHM, TP_SIZE, Flags, Plan
from specdial.tools.gpucheck.report import Report
from specdial_dev.bundle import machine

# Prefill graphs are left out for time. The user's flags come later, and so win.
GPU_FLAGS = ["--sampling-backend", "pytorch", "--cuda-graph-backend-prefill", "disabled"]


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python3 specdial-gpu.pyz",
        description=f"{__doc__} On a GPU the defaults are --shape llama-8b --backend triton "
        "--batch-sizes 1 4 16 64.",
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="with no GPU: take SGLang's CUDA branches, and compile its kernels for an H100",
    )
    parser.set_defaults(launcher="specdial_dev.bundle.launch", batch_sizes=None)
    args, server_flags = parser.parse_known_args(argv)
    args.server_flags = server_flags
    on_gpu = args.device == "cuda" and not args.dry_run
    args.batch_sizes = args.batch_sizes or ([1, 4, 16, 64] if on_gpu else [1, 4, 16])
    if on_gpu and not args.target:
        args.shape = args.shape or "llama-8b"
    flags = Flags(args.server_flags)
    has_own_model = args.target or flags.value("--model-path", "--model")
    # The user's speculative flags are for EAGLE-3, and DFlash's tiny model fits up to 4 ranks.
    fits = not (has_own_model or flags.words(speculative=True) or flags.number(*TP_SIZE) > 4)
    if fits and not args.dry_run:
        args.also = ["DFLASH"]
    if args.device == "cpu":
        if args.dry_run:
            raise SpecdialError("--dry-run rehearses --device cuda. Remove --device cpu.")
        return args
    named = {*(args.backend or ()), flags.value("--attention-backend")}
    if named - {None, "triton"}:
        raise SpecdialError(
            "The bundle has only the triton backend, since the others need kernel packages. "
            "Name no other, or run gpu-check where SGLang is installed."
        )
    args.backend, args.server_flags = ["triton"], [*GPU_FLAGS, *args.server_flags]
    if not (has_own_model or flags.value(ALGORITHM)):
        # The tiny shape would add MTP, whose experts' kernels the dry run does not rehearse.
        args.server_flags[:0] = [ALGORITHM, "EAGLE3"]
    if args.dry_run:
        args.pairs = 1  # it reports no speed
    return args


def run(args: argparse.Namespace) -> int:
    packages = machine.packages()
    plan = Plan(args, command.patched_release())
    if args.device == "cuda":
        machine.find_compilers()
        if not args.dry_run:
            machine.find_triton_tools()
    report = Report(args.report)
    report.say(
        f"specdial {version.current()} and SGLang {plan.release} from the bundle, with {packages}."
    )
    if args.dry_run:
        from specdial_dev.bundle.dry import rehearse

        return rehearse.run(plan, report)
    return command.run_plan(plan, command.device_name(args.device), report)


def main() -> int:
    try:
        return run(parse(sys.argv[1:]))
    except SpecdialError as error:
        print(f"specdial: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
