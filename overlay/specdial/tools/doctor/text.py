"""Doctor's report, as people read it."""

import shlex
from typing import Any

from specdial import tables
from specdial.catalog import methods
from specdial.catalog.features import FEATURES
from specdial.catalog.supported import feature_table
from specdial.control.settings import THRESHOLD, flag

VERDICTS = {
    True: "The server would start.",
    False: "The server would not start.",
    None: "Could not check whether the server would start.",
}
COLUMNS = [tables.Column(align="left", width=16), tables.Column(align="left")]
GPU_SOURCES = {
    "named": "as --gpu asks",
    "assumed": "assumed, since this machine has no GPU. Name yours with --gpu",
}


def _graph_rows(graphs: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [("Graphs", f"{graphs['count']} in all")]
    for depth, sizes in graphs["batch_sizes"].items():
        name = "off" if depth == "0" else f"depth {depth}"
        rows += [("", f"{name}: {len(sizes)} batch sizes, up to {sizes[-1]} requests")]
    rows += [("Graph memory", f"{graphs['reserved_bytes'] / 2**20:,.0f} MiB more on each rank")]
    kept = "its size could not be worked out, so the server may plan otherwise"
    if graphs["kv_share"]:
        kept = f"it keeps {graphs['kv_share']:.1%}"
    return [*rows, ("KV cache", f"it loses about {graphs['kv_tokens']:,} tokens; {kept}")]


def _lookup_rows(lookup: dict[str, Any]) -> list[tuple[str, str]]:
    if not lookup["on"]:
        return [("Lookup", f"off, because {lookup['reason']}")]
    texts = ["on"]
    if wide := " or ".join(map(str, lookup["wide_depths"])):
        texts = [f"on, and auto may go beyond the draft to depth {wide}"]
    if size := lookup["table_bytes"] / 2**20:
        held = "{tokens:,} tokens for each of {requests:,} requests".format(**lookup)
        texts.append(f"its table takes {size:,.1f} MiB on each rank, and holds {held}")
    return _listed("Lookup", texts)


def _listed(label: str, texts: list[str]) -> list[tuple[str, str]]:
    return [("" if index else label, text) for index, text in enumerate(texts)]


def of(report: dict[str, Any], with_flags: bool) -> str:
    rows = []
    if report["sglang"]:
        series = f" (for SGLang {report['release']})" if report["release"] else ""
        rows += [("SGLang", "{version} in {sglang}".format(**report))]
        rows += [("Patches", report["patches"] + series)]
    if not with_flags:
        lacks = [f"{FEATURES[name].label} ({why})" for name, why in report["lacks"].items()]
        rows += _listed("By release", [f"{where}: {labels}" for labels, where in feature_table()])
        rows += _listed("Not here", lacks)
    if gpu := report["gpu"]:
        size = f"{gpu['mebibytes'] / 1024:.0f} GiB"
        rows += [("GPU", f"{gpu['name']} with {size}, {GPU_SOURCES[gpu['source']]}")]
    if became := report["speculative_config"]:
        why = f", from {became['detected_from']}" if became["detected_from"] else ""
        rows += [("Method", became["method"] + why), ("As flags", shlex.join(became["flags"]))]
        rows += [("Warning", warning) for warning in became["warnings"]]
    if report["method"] == methods.LOOKUP_ALONE:  # Its worker's name would suggest n-gram.
        rows += [("Guesses", "by lookup alone, with no draft")]
    elif report["worker"]:
        rows += [("Worker", "{worker}, because {worker_reason}".format(**report))]
    if cap := report["max_running_requests"]:
        rows += [("Requests", f"at most {cap:,} at once")]
    if report["draft_upkeep"]:
        upkeep = methods.WHILE_OFF[report["draft_upkeep"]].format(report["draft_upkeep_reason"])
        rule = "schedule" if report["schedule"] else "threshold"
        rows += [(rule.title(), report[rule]), ("While off", upkeep)]
        rows += _listed("Costs while off", report["costs_while_off"])
        rows += _lookup_rows(report["lookup"])
        rows += _graph_rows(report["graphs"]) if report["graphs"] else []
    elif with_flags and report["ok"]:
        rows += [("specdial", f"not in use; add {flag(THRESHOLD)}")]
    rows += _listed("Unlike plain", report["differences"])
    for finding in report["draft_findings"] if not report["refused"] else ():
        rows += [("Draft", "{severity} {code}: {problem} {effect} {fix}".format(**finding))]
    rows += [("Refused", reason) for reason in report["refused"]]
    rows += [("Not checked", reason) for reason in report["unchecked"]]
    verdict = VERDICTS[report["ok"]]
    if report["ok"] and not with_flags:
        verdict = "Add server flags to check them too."
    lines = [tables.row(COLUMNS, row, gap=1) for row in rows]
    return "\n".join([*lines, verdict])
