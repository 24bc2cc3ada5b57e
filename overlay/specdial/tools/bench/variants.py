"""The ways of serving that are compared, and the servers that they need."""

import importlib.util
import json
from dataclasses import dataclass, field
from pathlib import Path

from specdial.catalog import methods
from specdial.control.settings import LIVE_FIELDS, MAX_BATCH, STOCK_MAX_BATCH, Settings, flag
from specdial.errors import SpecdialError
from specdial.tools.bench.flags import SHAPE, Flags, words

# In the order of a round, which keeps the pairs that matter most close in time.
NAMES = (
    *("control", "auto", "plain", "off", "threshold", "on", "always"),
    *("adaptive", "adaptive-zero"),
)
STARTED = tuple(name for name in NAMES if name not in ("off", "on"))  # by default
# On a running server, control is off once more, and threshold is its own threshold or schedule.
LIVE = ("control", "auto", "off", "threshold", "on")
SWITCHING = ("auto", "threshold", "off", "on")
LEARNING = ("auto", "adaptive")
DEFAULT_THRESHOLD = 8

Setting = dict[str, object]


@dataclass
class Launch:
    """One server, and the live setting that makes each of its variants."""

    flags: list[str]
    variants: dict[str, Setting | None]
    optional: bool = False  # SGLang may refuse it, and the run goes on
    files: dict[str, str] = field(default_factory=dict)  # by the flag that names each


def live(settings: Settings) -> Setting:
    """Every field, so that nothing is left of the setting before."""
    return {name: settings.values()[name] for name in LIVE_FIELDS}


def fixed_setting(flags: Flags) -> Settings:
    """What the `threshold` variant runs."""
    own = flags.control
    return own if own and not own.auto else Settings(DEFAULT_THRESHOLD)


def _lack_of_adaptive(flags: Flags, zero: bool) -> str | None:
    package = importlib.util.find_spec("sglang")
    if package is None or not package.submodule_search_locations:
        raise SpecdialError(
            "This Python has no SGLang. Run specdial where the server runs, or use --url."
        )
    module = Path(package.submodule_search_locations[0], "srt/speculative/adaptive_spec_params.py")
    if not module.exists():
        return "this SGLang has no --speculative-adaptive"
    if not flags.has_stock:
        return "the launch has no draft"
    method = methods.find(flags.algorithm)
    if flags.algorithm and not (method and method.has_adaptive):
        return f"--speculative-adaptive does not cover {flags.algorithm}"
    if zero and b"batch_size" not in module.read_bytes():  # it would ignore our config in silence
        return "this SGLang's adaptive mode does not go by batch size"
    if zero and fixed_setting(flags).threshold in (None, 0):
        return "it copies a threshold above 0, and none is given"
    return None


def plan(
    flags: Flags,
    names: list[str],
    largest: int,
    notes: list[str],
    apart: bool = False,
    auto_defaults: bool = False,
) -> list[Launch]:
    """The switching variants share a server, unless they must be `apart`. They come first, since
    they are the likeliest to refuse the flags. With `auto_defaults`, `auto` picks its own shape."""
    if "always" in names and not flags.has_stock:
        notes.append("The launch has no draft, so on (lookup alone) stands in for always.")
        names = ["on" if name == "always" else name for name in names]
    # An idle server must leave the cores alone, and each must admit the largest load.
    plain = words({"--max-running-requests": [str(largest)], **flags.common, "--sleep-on-idle": []})
    stock, fixed = [*plain, *words(flags.speculation)], fixed_setting(flags)
    ours = {
        "auto": Settings(auto=True),
        "threshold": fixed,
        "off": Settings(0),
        "on": Settings(largest),
    }
    ours = {name: settings for name, settings in ours.items() if name in names}
    # A schedule's depths get graphs only if the server starts with it.
    alone = ["threshold"] if "threshold" in ours and fixed.schedule else []
    launches = []
    # Shared, `auto` would get the others' ceiling, or they would get its chain and its lookup.
    raised = max((each.graph_ceiling for each in ours.values()), default=0) > STOCK_MAX_BATCH
    alike = flags.fix_the_shape and flags.fix_lookup and not auto_defaults
    if "auto" in ours and (raised or not alike):
        alone.append("auto")
    alone = list(ours) if apart else alone
    groups = [[name for name in ours if name not in alone], *([name] for name in alone)]
    for group in filter(None, groups):
        values = ours[group[0]].values()
        ceiling = max(ours[name].graph_ceiling for name in group)
        if flags.control and flags.control.max_batch:
            values[MAX_BATCH] = flags.control.max_batch
        elif ceiling > ours[group[0]].graph_ceiling:
            values[MAX_BATCH] = int(ceiling)
        own = words({flag(name): [str(v)] for name, v in values.items() if v is not None})
        settings = {name: live(ours[name]) if len(group) > 1 else None for name in group}
        dropped = SHAPE if auto_defaults and "auto" in group else ()
        kept = {name: value for name, value in flags.speculation.items() if name not in dropped}
        launches.append(Launch([*plain, *words(kept), *words(flags.lookup), *own], settings))
    for name, arguments in (("always", stock), ("plain", plain), ("control", plain)):
        if name in names:
            launches.append(Launch(arguments, {name: None}))
    for name in ("adaptive", "adaptive-zero"):
        lack = _lack_of_adaptive(flags, zero=name != "adaptive")
        if name in names and lack:
            notes.append(f"{name} is left out: {lack}.")
        elif name in names:
            launch = Launch([*stock, "--speculative-adaptive"], {name: None}, optional=True)
            if name != "adaptive":
                slots = {1: flags.depth, int(fixed.reach) + 1: 0}
                config = {size: {"candidate_steps": [depth]} for size, depth in slots.items()}
                launch.files["--speculative-adaptive-config"] = json.dumps(config)
            launches.append(launch)
    if not launches:
        raise SpecdialError(f"{' '.join(notes)} Choose other --variants.")
    return launches
