"""Say what a server with these flags would get, without loading a model.

Any other arguments are the server's. With none, only the installation is checked.
"""

import argparse
import contextlib
import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any

from specdial import releases
from specdial.control.settings import FIELDS, SCHEDULE, THRESHOLD, flag
from specdial.errors import SpecdialError
from specdial.patching import patcher
from specdial.patching.tree import Tree

TAKES_SERVER_FLAGS = True
REPORT_FORMAT = 1
COSTS = [
    "the draft's weights, KV cache and graphs stay in memory",
    "KV slots stay reserved for each request's draft tokens",
]
WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.gguf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    keys = ("sglang", "version", "release", "patches", "worker", "worker_reason", "threshold")
    report: dict[str, Any] = dict.fromkeys(
        (*keys, "schedule", "draft_upkeep", "draft_upkeep_reason")
    )
    report.update(format=REPORT_FORMAT, max_running_requests=None, costs_while_off=[], refused=[])
    try:
        _check_tree(report)
        if args.server_flags:
            _check_flags(report, args.server_flags)
    except SpecdialError as error:
        report["refused"].append(str(error))
    report["ok"] = not report["refused"]
    print(json.dumps(report, indent=2) if args.json else _text(report, bool(args.server_flags)))
    return 0 if report["ok"] else 1


def _check_tree(report: dict[str, Any]) -> None:
    tree = Tree.of_python()
    report.update(sglang=str(tree.root), version=tree.version, patches="do not fit")
    plan = patcher.plan_apply(tree)
    assert plan.record is not None
    report["release"] = plan.record.release
    if plan.sources:
        some = patcher.plan_revert(tree).sources
        report["patches"] = "partly applied, or out of date" if some else "not applied"
        raise SpecdialError(f"The patches are {report['patches']}. Run `specdial apply-patches`.")
    report["patches"] = "applied, untested on this tree" if plan.record.untested else "applied"


def _preview(release: str, flags: list[str]) -> Any:
    """SGLang's own parsing and checks, with their output held back."""
    output = io.StringIO()
    logging.disable(logging.WARNING)
    try:
        with (
            warnings.catch_warnings(record=True),
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(output),
        ):
            return releases.load(release, "launch").preview(flags)
    except SystemExit:  # argparse has printed its usage, and then the reason
        raise SpecdialError(output.getvalue().rpartition("error: ")[2].strip()) from None
    except ImportError as error:
        raise SpecdialError(
            f"SGLang does not import: {error}. Without a GPU, set SPECDIAL_CPU=1 and pass "
            "--device cpu."
        ) from error
    except Exception as error:
        raise SpecdialError(str(error) or f"SGLang stops with {error!r}") from error
    finally:
        logging.disable(logging.NOTSET)


def _check_flags(report: dict[str, Any], flags: list[str]) -> None:
    from specdial.releases.common.attach import require_known
    from specdial.releases.common.launch import read_settings
    from specdial.runtime.upkeep import unlisted_by_config

    preview = _preview(report["release"], flags)
    args = preview.args
    report["max_running_requests"] = args.max_running_requests
    for config in filter(None, (preview.target, preview.draft)):
        folder = Path(config.model_path)
        needs_weights = folder.is_dir() and args.load_format == "auto"
        if needs_weights and not any(any(folder.glob(pattern)) for pattern in WEIGHTS):
            raise SpecdialError(f"{folder} holds no weights. Download them, or correct the path.")
    if preview.worker is None:
        return
    report.update(worker=preview.worker, worker_reason=preview.why)
    if all(getattr(args, field) is None for field in FIELDS):
        return

    settings = read_settings(args)
    require_known(preview.worker, releases.load(report["release"], "attach").WORKERS)
    if preview.draft is None:
        raise SpecdialError("There is no draft. Add --speculative-draft-model-path.")
    kv_dtype = preview.draft.dtype if args.kv_cache_dtype == "auto" else args.kv_cache_dtype
    no_fill = unlisted_by_config(preview.draft, preview.target, preview.backends, kv_dtype)
    upkeep = "a one-token pass of the draft" if no_fill else "the fill (two small projections)"
    report.update(
        threshold=settings.values()[THRESHOLD],
        schedule=settings.values()[SCHEDULE],
        draft_upkeep="extend" if no_fill else "fill",
        draft_upkeep_reason=no_fill,
        costs_while_off=[f"every step has {upkeep}", *COSTS, *preview.costs],
    )


def _text(report: dict[str, Any], with_flags: bool) -> str:
    rows = []
    if report["sglang"]:
        series = f" (series {report['release']})" if report["release"] else ""
        rows += [("SGLang", "{version} in {sglang}".format(**report))]
        rows += [("Patches", report["patches"] + series)]
    if report["worker"]:
        rows += [("Worker", "{worker}, because {worker_reason}".format(**report))]
    if report["draft_upkeep"]:
        reason = report["draft_upkeep_reason"]
        upkeep = f"kept warm by its own extend, because {reason}" if reason else "the fill"
        rule = "schedule" if report["schedule"] else "threshold"
        rows += [(rule.title(), report[rule]), ("Draft while off", upkeep)]
        rows += [("Still costs" * (n == 0), c) for n, c in enumerate(report["costs_while_off"])]
    elif with_flags and report["ok"]:
        rows += [("Switch", f"not in use; add {flag(THRESHOLD)}")]
    rows += [("Refused", reason) for reason in report["refused"]]
    verdict = "The server would start." if with_flags else "Add server flags to check them too."
    lines = [f"{label:17}{text}" for label, text in rows]
    return "\n".join([*lines, verdict if report["ok"] else "The server would not start."])
