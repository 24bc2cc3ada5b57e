"""Draws throughput against load, with the crossover."""

from pathlib import Path

from specdial.bench.report import heading
from specdial.bench.results import Result
from specdial.errors import SpecdialError

STYLES = {
    "plain": ("grey", "-"),
    "off": ("black", "--"),
    "always": ("tab:red", "-"),
    "on": ("tab:orange", "--"),
    "adaptive": ("tab:brown", ":"),
    "adaptive-zero": ("tab:pink", ":"),
    "threshold": ("tab:green", "--"),
    "auto": ("tab:blue", "-"),
}


def check(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise SpecdialError(
            f"Cannot write {path}. Name a .png, .svg or .pdf in an existing folder."
        )
    if path.exists():
        raise SpecdialError(f"{path} exists. Name another --plot, or remove it.")


def draw(result: Result, path: Path) -> str:
    """Returns a line that says what came of it."""
    rows = [row for row in result.summary["rows"] if row["part"] == "sweep"]
    if not rows:
        return "There is no sweep to plot."
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return "The plot needs matplotlib. Install it, then use --report with --plot."
    figure = Figure(figsize=(10, 4), layout="constrained")
    rates, ratios = figure.subplots(1, 2)
    base = "plain" if any(row["variant"] == "plain" for row in rows) else "off"
    paired = [r for r in result.summary["ratios"] if r["part"] == "sweep" and r["over"] == base]
    for name, (colour, dashes) in STYLES.items():
        style = {"color": colour, "linestyle": dashes, "marker": "o", "markersize": 3}
        if own := [(r["load"], r["tokens_per_second"]) for r in rows if r["variant"] == name]:
            rates.plot(*zip(*own, strict=True), label=name, **style)
        if pairs := [row for row in paired if row["variant"] == name]:
            loads = [row["load"] for row in pairs]
            ratios.plot(loads, [row["ratio"] for row in pairs], **style)
            ends = zip(*(row["interval"] or [row["ratio"]] * 2 for row in pairs), strict=True)
            ratios.fill_between(loads, *ends, color=colour, alpha=0.1, linewidth=0)
    ratios.axhline(1, color="grey", linewidth=1)
    loads, cross = sorted({row["load"] for row in rows}), result.summary["crossover"]
    for axes, label in ((rates, "tokens a second"), (ratios, f"over {base}, with 95% interval")):
        axes.set(xscale="log", xlabel="requests", ylabel=label)
        axes.set_xticks(loads, map(str, loads))
        axes.minorticks_off()
        if cross:
            axes.axvline(cross, color="black", linewidth=0.8, label=f"crossover, {cross:.1f}")
    rates.set_ylim(bottom=0)
    rates.legend()
    figure.suptitle(heading(result), parse_math=False)
    try:
        figure.savefig(path, dpi=90)
    except OSError as error:
        raise SpecdialError(f"Cannot write {path}: {error.strerror}. Name another file.") from None
    return f"The plot is in {path}."
