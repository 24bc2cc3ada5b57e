"""The tables that are printed."""

from specdial import tables
from specdial.catalog.methods import LOOKUP_ALONE
from specdial.tables import Column
from specdial.tools.bench import advice
from specdial.tools.bench.flags import SHAPE
from specdial.tools.bench.plan import SCHEDULED
from specdial.tools.bench.records import Place, VariantFacts
from specdial.tools.bench.results import Result

CACHED = "on a prefix cached while off"
FIGURES = (
    *("load", "variant", "tok/s", "TPOT ms", "p99", "TTFT ms", "p99", "accept", "lookup", "on"),
    *("answer ms", "p99", "held"),
)
NEEDS = {
    "sweep": "a variant that can run one of --loads",
    "cached": "a variant that can run one of --loads",
    "trace": "two different loads",
    "timeline": "two different loads, and a variant besides the control and the adaptive ones",
    "hover": "the threshold variant, with a threshold above 0, and no --url",
    "cross-check": "plain or off, and SGLang's load generator",
    "resume": "always running at the same time as threshold, auto, off or on",
}
VARIANTS = {
    "control": "a second run with no speculation, which shows the noise",
    "auto": "specdial chooses the depth",
    "plain": "SGLang with no speculation",
    "off": "specdial, held off",
    "threshold": "specdial with a fixed threshold or schedule",
    "on": "specdial, held on",
    "always": "SGLang's own speculation",
    "adaptive": "SGLang's --speculative-adaptive",
    "adaptive-zero": "SGLang's --speculative-adaptive, set to imitate the threshold",
}
LEGEND = {
    "load": "requests at once, unless it says otherwise; in trace and hover it changes between two",
    "tok/s": "tokens generated in a second, by all requests together",
    "TPOT, TTFT": "a request's median time for each token, and to its first",
    "answer": "a request's median time to its last token",
    "p99": "the 99th percentile of the column to its left",
    "accept": "the tokens that a request gets from a speculative step",
    "lookup": "the share of accepted tokens that came from the request's own text",
    "on": "the share of steps that speculated",
    "held": "the mean number of requests in flight",
}
RATIO_LEGEND = [
    "Above 1, the first variant is faster. An interval that holds 1 shows no difference.",
    "A pair is a round that gave both the same requests. A fixed mode never or always speculates.",
]
FALLING_BEHIND = 2  # a burst of arrivals that lasts this many times its span had a growing queue
FIGURE_COLUMNS = [
    Column(title, "left" if title in ("load", "variant") else "right") for title in FIGURES
]
RATIO_COLUMNS = [
    Column("load", "left"),
    Column("speed", "left"),
    Column("ratio"),
    Column("95% interval"),
    Column("pairs"),
    Column("", "left"),
]
MEMORY_COLUMNS = [Column("peak memory", "left"), Column("host MiB"), Column("GPU MiB")]


def _shown(value: float | None, form: str) -> str | None:
    return None if value is None else format(value, form)


def _load(result: Result, row: Place) -> str:
    load = row["load"]
    labels = {
        "trace": f"trace {result.settings['trace'][0]}/{load:g}",
        "hover": f"hover {load - 1:g}/{load:g}",
        "cached": f"cached {load:g}",
        "rate": f"{load:g} a second",
        "arrivals": f"arrivals {load:g}x",
    }
    return labels.get(row["part"], f"{load:g}")


def _figures(result: Result) -> list[str]:
    rows = [
        (
            _load(result, row),
            row["variant"],
            f"{row['tokens_per_second']:.1f}",
            *(row["tpot_ms"] or (None, None)),
            *(row["ttft_ms"] or (None, None)),
            _shown(row["accept_length"], ".2f"),
            _shown(row.get("lookup_share"), ".0%"),
            _shown(row["speculating"], ".0%"),
            *(row.get("latency_ms") or (None, None)),
            row.get("held"),
        )
        for row in result.summary["rows"]
    ]
    return [*tables.table(FIGURE_COLUMNS, rows), "", *_legend(result)] if rows else []


def _legend(result: Result) -> list[str]:
    ran = {row["variant"] for row in result.summary["rows"]}
    meanings = {name: meaning for name, meaning in VARIANTS.items() if name in ran}
    if "threshold" in meanings and "threshold" in result.settings:
        meanings["threshold"] = f"specdial with the {result.settings['threshold']}"
    if (own := result.settings.get("own")) and own["variant"] in meanings:
        meanings[own["variant"]] += ": the server's own setting"
    width = max(map(len, [*meanings, *LEGEND]))
    return [
        line
        for title, entries in (("Variants:", meanings), ("Columns:", LEGEND))
        for line in (title, *(f"  {name:{width}}  {text}" for name, text in entries.items()))
    ]


def _ratios(result: Result) -> list[str]:
    rows = [
        (
            _load(result, row),
            f"{row['variant']} over {row['over']}",
            f"{row['ratio']:.3f}",
            "{:.3f} to {:.3f}".format(*row["interval"]) if row["interval"] else None,
            row["pairs"],
            row["why"],
        )
        for row in result.summary["ratios"]
    ]
    return [*tables.table(RATIO_COLUMNS, rows), *RATIO_LEGEND] if rows else []


def _memory(result: Result) -> list[str]:
    rows = [
        (name, facts["host_mib"], facts.get("gpu_mib"))
        for name, facts in result.variants.items()
        if "host_mib" in facts
    ]
    return tables.table(MEMORY_COLUMNS, rows) if rows else []


def _skipped(result: Result) -> list[str]:
    """Each part that was asked for and has no figures."""
    settings = result.settings
    asked = list(settings.get("parts", []))
    asked += ["rate"] * bool(settings.get("rates")) + ["arrivals"] * bool(
        settings.get("rate_scales")
    )
    apart = {
        "cross-check": result.cross_check,
        "resume": result.resume,
        "timeline": result.timelines,
    }
    ran = {burst["part"] for burst in result.bursts} | {part for part in apart if apart[part]}
    missing = [part for part in asked if part not in ran]
    if not result.complete:
        return ["The run was cut short" + (f", with no {', '.join(missing)}." if missing else ".")]
    return [f"{part} is skipped: it needs {NEEDS.get(part, NEEDS['sweep'])}." for part in missing]


def _on_the_load(result: Result) -> list[str]:
    notes = []
    sweep = [burst for burst in result.bursts if burst["part"] == "sweep"]
    if sweep and not result.settings.get("whole_answers"):
        notes.append(
            "This sweep timed only the start of each answer, without its prefill, which flatters "
            "speculation. Measure again before you act on it."
        )
    if short := {b["load"] for b in result.bursts if b.get("running", b["load"]) < b["load"]}:
        notes.append(f"At a load of {min(short)}, some requests queued. The KV pool may be small.")
    natural = [b for b in result.bursts if "cut" in b and b["part"] != "arrivals"]
    if (cut := sum(burst["cut"] for burst in natural)) and not result.settings.get("ignore_eos"):
        share = cut / sum(len(burst["latency_ms"]) for burst in natural)
        notes.append(f"{share:.0%} of answers ended at --tokens or at a limit of their own.")
    scheduled = [burst for burst in result.bursts if burst["part"] in SCHEDULED]
    if scheduled:
        notes.append(
            "Under --rate and --arrivals, a ratio compares the tokens a second that one request "
            "gets, with its wait and its prefill."
        )
    for burst in scheduled:
        lasted = sum(burst["latency_ms"]) / 1000 / max(burst["held"], 0.01)
        full = burst["held"] > result.settings["loads"][-1]
        if full and lasted > FALLING_BEHIND * result.settings["arrival_seconds"]:
            notes.append(f"{burst['variant']} fell behind at {_load(result, burst)}.")
    return list(dict.fromkeys(notes))


def _on_the_cache(result: Result) -> list[str]:
    notes = []
    groups = {"": ("sweep", "trace", *SCHEDULED), " in the cached part": ("cached",)}
    for where, parts in groups.items():
        bursts = [burst for burst in result.bursts if burst["part"] in parts]
        if prompt := sum(burst.get("prompt_tokens", 0) for burst in bursts):
            cached = sum(burst.get("cached_tokens", 0) for burst in bursts)
            notes.append(
                f"{cached / prompt:.0%} of prompt tokens{where} came from the prefix cache."
            )
    return notes


def _notes(result: Result) -> list[str]:
    notes = [*result.notes, *_skipped(result)]
    if any(row["pairs"] < advice.LEAST_PAIRS for row in result.summary["ratios"]):
        notes.append(
            f"Some ratios have fewer than {advice.LEAST_PAIRS} pairs. Do not rely on them."
        )
    if result.bursts and not any(burst["variant"] == "control" for burst in result.bursts):
        notes.append("No control ran, so nothing shows how far two equal servers differ.")
    if result.settings.get("auto_defaults"):
        notes.append(f"auto ran without {', '.join(SHAPE)}. Leave them out to get its figures.")
    if result.settings.get("side_by_side"):
        notes.append("The servers ran at once on one core. Times are each one's processor time.")
    if len(result.groups) > 1:
        order = "; then ".join(", ".join(group) for group in result.groups)
        notes.append(
            f"These ran in turn: {order}. An interval between two turns misses the machine's "
            "drift. A small --max-total-tokens lets more servers share a GPU."
        )
    notes += [*_on_the_load(result), *_on_the_cache(result)]
    if check := result.cross_check:
        notes.append(
            "For {variant} at {load} requests, {generator} has a median TPOT of {their_tpot_ms} "
            "ms, and this benchmark {our_tpot_ms} ms.".format(**check)
        )
    if resume := result.resume:
        lengths = {
            "just after a resume": resume["after_resume"],
            CACHED: resume["on_cached_prefix"],
        }
        for when, (ours, always) in lengths.items():
            if ours and always:
                notes.append(
                    f"The accept length {when} is {ours:.3f}, {ours / always:.3f}x always on's."
                )
    return notes


def heading(result: Result) -> str:
    # A server with the switch says the most.
    servers = result.variants.values()
    facts = max(servers, key=lambda each: bool(each.get("worker")), default=VariantFacts())
    names = (facts.get("algorithm"), facts.get("worker"), facts.get("device"))
    return ", ".join([f"SGLang {facts.get('sglang')}", *filter(None, names)])


def _so_far(result: Result) -> list[str]:
    """What is known besides the verdict."""
    summary, lines = result.summary, []
    if own := result.settings.get("own"):
        measured = summary.get("of_own_setting") or ""
        lines.append(f"The server's own setting is {own['flags']}. {measured}".strip())
    if summary.get("verdict") == advice.UNSURE:
        facts = [f"  {fact}" for fact in summary.get("established", [])]
        lines += ["This run established:", *facts] if facts else ["This run established nothing."]
    return lines


def _about(seconds: float) -> str:
    minutes = max(round(seconds / 60), 1)
    return f"{minutes} min" if minutes < 120 else f"{minutes / 60:.1f} hours"


def _advice(result: Result) -> list[str]:
    summary, own = result.summary, result.settings.get("own")
    flag = summary["flag"]
    is_own = own is not None and flag == own["flags"]
    verdict = summary.get("verdict", advice.UNSURE).capitalize()
    if flag:
        verdict = f"{'Keep' if is_own else 'Use'} {flag}"
    algorithms = {facts.get("algorithm") for facts in result.variants.values()}
    if summary.get("verdict") == advice.REMOVE and LOOKUP_ALONE in algorithms:
        verdict = "Serve without specdial"
    lines = [f"{verdict}: {summary['why']}."]
    if flag and own and not is_own:
        lines.append(f"Until you restart with that, run: specdial set {flag.split()[-1]} URL")
    if rerun := summary.get("rerun"):
        purpose = "To try it on the other loads, run" if flag else "Run"
        seconds = summary.get("rerun_seconds")
        length = f", for about {_about(seconds)}," if seconds else ""
        lines.append(f"{purpose} the same command{length} with: {rerun}")
    return lines


def text(result: Result) -> str:
    sections = (
        [heading(result)],
        *(section(result) for section in (_figures, _ratios, _memory, _notes, _so_far, _advice)),
    )
    return "\n\n".join("\n".join(lines) for lines in sections if lines)
