"""Whether a running server can take new settings, with the depths and graphs that it has."""

import logging

from specdial.control.settings import MAX_BATCH, SCHEDULE, Settings, SettingsError, flag
from specdial.control.switch import Switch

logger = logging.getLogger("specdial")


def checked(switch: Switch, settings: Settings) -> Settings:
    """Raises SettingsError unless this server can run under them."""
    settings.check_depth(switch.full_depth)
    if settings.reach > switch.ceiling:
        raise SettingsError(
            f"Speculative graphs were captured for up to {switch.ceiling:.0f} requests. Stay "
            f"within that, or restart with a larger {flag(MAX_BATCH)}."
        )
    for depth, limit in switch.reach.limits.items():
        if _asked_of(switch, depth, settings) > limit:
            raise SettingsError(
                f"Depth {depth} can take up to {limit:.0f} requests here. Stay within that, or "
                f"restart with a larger {flag(MAX_BATCH)}."
            )
    scheduled = {depth for _, depth in settings.schedule}
    if unsound := scheduled & switch.dropped.keys():
        depth = min(unsound)
        raise SettingsError(
            f"Depth {depth} {switch.dropped[depth]}. Use these: {sorted(switch.widths)}."
        )
    if missing := scheduled - switch.widths.keys():
        raise SettingsError(
            f"Depth {min(missing)} has no graphs; these have: {sorted(switch.widths)}. Use "
            f"those, or restart with this {flag(SCHEDULE)}."
        )
    return settings


def on_threshold(switch: Switch, running: int) -> int:
    """The largest threshold that has graphs, on a rank that holds at most `running` requests."""
    by_depth = (switch.reach.limits, switch.graph_ceilings)
    bounds = [each.get(switch.threshold_depth, running) for each in by_depth]
    return int(min(running, switch.ceiling, switch.settings.max_batch or running, *bounds))


def warn_beyond_graphs(switch: Switch, settings: Settings) -> None:
    for depth, ceiling in switch.graph_ceilings.items():
        wanted = _asked_of(switch, depth, settings)
        if settings.auto and not switch.reach.limits:
            wanted = switch.ceiling
        if wanted > ceiling and switch.logs:
            logger.warning(
                "specdial: depth %d has graphs for up to %.0f requests, and is slower above "
                "that. Restart with %s to capture more.",
                depth,
                ceiling,
                flag(MAX_BATCH),
            )


def _asked_of(switch: Switch, depth: int, settings: Settings) -> float:
    """The largest batch that a threshold or a schedule runs at this depth."""
    if depth == switch.threshold_depth and settings.threshold:
        return settings.threshold
    return settings.reach_of(depth)
