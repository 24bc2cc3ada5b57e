"""Works out what a launch would get, as the report that `doctor --json` prints."""

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from specdial.catalog import methods
from specdial.catalog.supported import RELEASES
from specdial.control.settings import FIELDS, SCHEDULE, STATE, THRESHOLD
from specdial.drafts.source import UnreachableError, UnreadableError
from specdial.errors import SpecdialError, check_all
from specdial.numbers import whole_number
from specdial.patching import patcher
from specdial.patching.tree import Tree, locate
from specdial.quoting import abridged
from specdial.releases import adapters
from specdial.runtime.requests.differences import differences
from specdial.tools.doctor import gpus, launch_line, model_names

REPORT_FORMAT = 1
WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.gguf")
ASSUMED_GPU = "h100"
DRAFT_MEMORY = "the draft's weights, KV cache and graphs stay in memory"
SLOTS = "KV slots stay reserved for each request's guesses"
# What each kind of upkeep costs while off.
COSTS = {
    methods.FILL: ["every step also writes the draft's KV cache", DRAFT_MEMORY],
    methods.KEPT_WARM: ["every step also runs the draft on one token", DRAFT_MEMORY],
    methods.CATCH_UP: ["the draft must read what it missed before it speculates", DRAFT_MEMORY],
    methods.TRIE: ["a thread stores the n-grams of new text"],
    methods.SHARED: ["the draft's weights and graphs stay in memory"],
}


def check(server_flags: list[str], gpu: str | None) -> dict[str, Any]:
    report = new_report()
    with _noting(report):
        _check_tree(report)
    if server_flags and not report["refused"]:
        check_launch(report, server_flags, gpu)
    report["ok"] = False if report["refused"] else None if report["unchecked"] else True
    return report


def new_report() -> dict[str, Any]:
    keys = ("sglang", "version", "release", "patches", "worker", "worker_reason", "threshold")
    report: dict[str, Any] = dict.fromkeys(
        (*keys, "schedule", "draft_upkeep", "draft_upkeep_reason", "speculative_config", "graphs")
    )
    report.update(format=REPORT_FORMAT, max_running_requests=None, costs_while_off=[], refused=[])
    report.update(unchecked=[], draft_findings=[], differences=[], off_step=None, gpu=None)
    report.update(lacks={}, method=None, lookup=None)
    return report


class UncheckedError(SpecdialError):
    """Something on this machine keeps doctor from an answer."""


def _note(report: dict[str, Any], error: SpecdialError) -> None:
    is_open = isinstance(error, (UncheckedError, UnreachableError))
    noted = report["unchecked" if is_open else "refused"]
    noted += [reason for reason in map(abridged, error.reasons) if reason not in noted]


@contextlib.contextmanager
def _noting(report: dict[str, Any]) -> Iterator[None]:
    """An error ends only the checks inside."""
    try:
        yield
    except SpecdialError as error:
        _note(report, error)
    except ImportError as error:
        _note(report, _cannot_import(error))


def _cannot_import(error: BaseException) -> UncheckedError:
    return UncheckedError(
        f"SGLang does not import here: {error}. Install what it lacks, or plan for a GPU with "
        "--gpu NAME. For a server on the CPU, set SPECDIAL_CPU=1 and pass --device cpu."
    )


def check_launch(report: dict[str, Any], words: list[str], gpu: str | None = None) -> None:
    """Fills in a report that has its release."""
    with _noting(report):
        flags, variables = launch_line.split(words, RELEASES[report["release"]].since("0.5.19"))
        os.environ.update(variables)
        # Configs are read ahead of SGLang, which has no limits, and whose warnings are held back.
        given = launch_line.given(flags)
        missing = model_names.problems(given)
        for error in missing.values():
            _note(report, error)
        launch = _import_launch(report, gpu, given.get("device"))
        with _noting(report):
            if not (report["unchecked"] or given.get("model_path") in missing):
                _check_preview(report, _preview(launch, flags, missing))
                return
        _check_own_flags(given)


def _check_tree(report: dict[str, Any]) -> None:
    root = locate("sglang", sys.executable)
    if root is None:
        raise SpecdialError(f"{sys.executable} has no SGLang. Install specdial beside SGLang.")
    tree = Tree(root)
    report.update(sglang=str(tree.root), version=tree.version, patches="do not fit")
    plan = patcher.plan_apply(tree)
    assert plan.fit is not None
    report.update(release=plan.fit.series.release, lacks=plan.fit.lacking)
    if plan.sources:
        some = patcher.plan_revert(tree).sources
        report["patches"] = "partly applied, or out of date" if some else "not applied"
        raise SpecdialError(f"The patches are {report['patches']}. Run `specdial apply-patches`.")
    report["patches"] = "applied, untested on this tree" if plan.fit.is_untested else "applied"


def _choose_gpu(report: dict[str, Any], name: str | None, device: str | None) -> None:
    """SGLang resolves graph sizes, backends and limits by the device, so it has to see one."""
    is_cuda = str(device).startswith("cuda")
    if name and device and not is_cuda:
        raise SpecdialError(f"--gpu {name} contradicts --device {device}. Remove one.")
    if not name:
        wants_gpu = is_cuda if device else os.environ.get("SPECDIAL_CPU") != "1"
        if not wants_gpu or gpus.has_accelerator():
            return
    gpu = gpus.pretend(name or ASSUMED_GPU)
    source = "named" if name else "assumed"
    report["gpu"] = {"name": gpu.name, "mebibytes": gpu.mebibytes, "source": source}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Holds SGLang's output back."""
    output = io.StringIO()
    logging.disable(logging.WARNING)
    try:
        with (
            warnings.catch_warnings(record=True),
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(output),
        ):
            yield
    except SystemExit:  # argparse has printed its usage, and then the reason
        raise SpecdialError(output.getvalue().rpartition("error: ")[2].strip()) from None
    finally:
        logging.disable(logging.NOTSET)


def _import_launch(report: dict[str, Any], gpu: str | None, device: str | None) -> Any:
    try:
        with _quietly():
            _choose_gpu(report, gpu, device)
            return adapters.launch(report["release"])
    except SpecdialError:
        raise
    except Exception as error:  # a library that does not fit torch or the driver raises anything
        raise _cannot_import(error) from error


def _preview(launch: Any, flags: list[str], missing: dict[str, UnreadableError]) -> Any:
    """SGLang's own parsing and checks, which stop at their first refusal."""
    try:
        with _quietly():
            return launch.preview(flags)
    except (SpecdialError, ImportError):
        raise
    except Exception as error:
        for name, plainer in missing.items():
            if name in str(error):
                raise plainer from error
        reason = str(error) or f"SGLang stops with {error!r}"
        raise (UncheckedError if _is_outage(error) else SpecdialError)(reason) from error


def _is_outage(error: BaseException | None) -> bool:
    """Whether the network is behind it. transformers words the Hub's errors anew."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    outages = (ConnectionError, TimeoutError, LocalEntryNotFoundError)
    return error is not None and (isinstance(error, outages) or _is_outage(error.__cause__))


def _check_own_flags(given: dict[str, Any]) -> None:
    """For a launch that may have stopped before SGLang passed its flags on to specdial."""
    from specdial.releases.common import launch, lookup_flags, refusals

    unknown = ("speculative_num_steps", "speculative_num_draft_tokens", "speculative_eagle_topk")
    args = SimpleNamespace(**given | dict.fromkeys(unknown))
    for field in (*FIELDS, STATE, "speculative_algorithm"):
        setattr(args, field, None if given.get(field) is None else str(given[field]))
    args.pp_size = whole_number(str(given.get("pp_size")), 1) or 1
    if lookup_flags.is_implied(args):
        args.speculative_algorithm = lookup_flags.ALONE["speculative_algorithm"]
    if launch.uses_switch(args) and not given.get("speculative_config"):
        check_all(lambda: launch.read_settings(args), lambda: refusals.refuse_unsupported(args))


def _check_preview(report: dict[str, Any], preview: Any) -> None:
    from specdial.releases.common import forecast
    from specdial.releases.common.config_flag import translation
    from specdial.releases.common.launch import read_settings, uses_switch
    from specdial.releases.common.workers import require_known
    from specdial.runtime.upkeep.choice import VERIFY, choose

    args = preview.args
    report["max_running_requests"] = args.max_running_requests
    if args.speculative_config is not None:
        launch = adapters.launch(report["release"])
        became = translation(preview.server_args, launch.from_modelscope)
        report["speculative_config"] = {
            key: getattr(became, key) for key in ("method", "detected_from", "flags", "warnings")
        }
    for config in filter(None, (preview.target, preview.draft)):
        folder = Path(config.model_path)
        needs_weights = folder.is_dir() and args.load_format == "auto"
        if needs_weights and not any(any(folder.glob(pattern)) for pattern in WEIGHTS):
            reason = f"{folder} holds no weights. Download them, or correct the path."
            _note(report, SpecdialError(reason))
    if preview.worker is None:
        return
    _check_draft(report, preview)
    report.update(method=preview.method_name, worker=preview.worker, worker_reason=preview.why)
    report["differences"] = differences(report["release"], args, uses_switch(args))
    if not uses_switch(args):
        return

    settings = read_settings(args)
    facts = forecast.facts(preview)
    adapter = RELEASES[report["release"]].adapter
    require_known(preview.worker, facts.method.drivers.get(adapter, {}))
    choice = choose(facts)
    upkeep_costs = [] if preview.method_name == methods.LOOKUP_ALONE else COSTS[choice.upkeep]
    costs = [*upkeep_costs, SLOTS, *preview.costs]
    if choice.off_step == VERIFY:
        costs.append(f"every step is SGLang's slower verify pass, because {choice.off_step_reason}")
    if cost := forecast.graph_cost(preview):
        report["graphs"] = _graphs(cost)
        report["max_running_requests"] = cost.max_running_requests
    report.update(
        threshold=settings.values()[THRESHOLD],
        schedule=settings.values()[SCHEDULE],
        draft_upkeep=choice.upkeep,
        draft_upkeep_reason=choice.upkeep_reason,
        off_step=choice.off_step,
        costs_while_off=costs,
        lookup=_lookup(preview, (cost or forecast.expected_cost(preview)).plan),
    )


def _lookup(preview: Any, plan: Any) -> dict[str, Any]:
    from specdial.runtime.graphs.memory import text_bytes

    rows, columns = plan.texts
    return {
        "on": preview.lookup,
        "reason": preview.why_no_lookup(),
        "wide_depths": sorted(plan.wide & plan.widths.keys()),
        "requests": rows,
        "tokens": min(columns, preview.target.context_len),
        "table_bytes": text_bytes(plan),
    }


def _graphs(cost: Any) -> dict[str, Any]:
    return {
        "count": cost.memory.graphs,
        "batch_sizes": {str(depth): sizes for depth, sizes in cost.sizes.items()},
        "reserved_bytes": cost.memory.total,
        "kv_tokens": cost.kv_tokens,
        "kv_share": cost.kv_share and round(cost.kv_share, 4),
    }


def _check_draft(report: dict[str, Any], preview: Any) -> None:
    """What the start-up check lets pass, or is not asked about for want of our flags."""
    from specdial.releases.common.drafts import verdict

    if found := verdict(report["release"], preview.args, preview.target):
        report["draft_findings"] = found.findings
        if any(finding["severity"] == "crash" for finding in found.findings):
            _note(report, SpecdialError(found.text))
        elif not found.findings and (found.warns or found.stops):
            _note(report, UncheckedError(found.text))
