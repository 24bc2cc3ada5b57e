"""What a planner has learnt, as named arrays that another planner can start from."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from specdial.control.auto import Planner
from specdial.control.costs import KNOTS, SPEED_DRIFT
from specdial.control.modes import depth_of

# Another machine, or another day, is a little faster or slower. This is a doubt of about 10%.
SPEED_DOUBT = 30 * SPEED_DRIFT
TRAFFIC_WEIGHT = 100.0  # the most draft tokens that yesterday's acceptance counts for


def remember(planner: Planner) -> dict[str, np.ndarray]:
    """Copies, which another thread may read."""
    costs, yields = planner.costs, planner.yields
    values: dict[str, ArrayLike] = {
        "modes": planner.modes,
        "cost_mean": costs.mean,
        "cost_covariance": costs.covariance,
        "cost_noise": costs.noise,
        "acceptance": yields.level,
        "acceptance_weight": yields.weight,
        "shape": yields.shape,
        "shape_weight": yields.shape_weight,
        "catch_up": (planner.catch_up.seconds, planner.catch_up.tokens),
        "savings": (planner.savings, planner.saved_steps),
        "context": planner.context,
        "timed": planner.timed,
        "busiest": planner.busiest,
    }
    if planner.lookup:
        chances = planner.lookup.chances()
        values["lookup"] = [planner.lookup.trust, *(chance.value for chance in chances)]
    return {name: np.array(value, dtype=np.float64).ravel() for name, value in values.items()}


def recall(planner: Planner, memory: Mapping[str, np.ndarray]) -> None:
    """Raises ValueError, and changes nothing, unless the memory is of a planner like this one."""
    own = remember(planner)
    # Format 1 has the depths alone, and names them only in the server's key.
    depths = np.array([mode for mode in planner.modes if mode == depth_of(mode)])
    memory = {**{name: own[name] for name in own.keys() & {"lookup"}}, "modes": depths, **memory}
    entries = 2 * KNOTS * len(memory["modes"])
    sizes = {"modes": len(memory["modes"]), "cost_mean": entries, "cost_covariance": entries**2}
    for name, ours in own.items():
        if name not in memory or len(memory[name]) != sizes.get(name, len(ours)):
            raise ValueError(f"{name} is missing, or of another size")
        if not np.isfinite(memory[name]).all():
            raise ValueError(f"{name} is not finite")
    costs, yields = planner.costs, planner.yields
    covariance = memory["cost_covariance"].reshape(entries, entries)
    costs.adopt(memory["modes"].astype(int).tolist(), memory["cost_mean"], covariance)
    costs.covariance += SPEED_DOUBT * costs.speed
    if planner.lookup:
        trust, *values = memory["lookup"].tolist()
        planner.lookup.trust = int(trust)
        for chance, value in zip(planner.lookup.chances(), values, strict=True):
            chance.value = value
    costs.noise = memory["cost_noise"].item()
    yields.level = memory["acceptance"].item()
    yields.weight = min(memory["acceptance_weight"].item(), TRAFFIC_WEIGHT)
    yields.shape = memory["shape"].tolist()
    yields.shape_weight = memory["shape_weight"].tolist()
    planner.catch_up.seconds, planner.catch_up.tokens = memory["catch_up"].tolist()
    planner.savings, planner.saved_steps = memory["savings"].tolist()
    planner.debt = planner.most_debt / 2  # a server that knows this much needs fewer early trials
    planner.context = memory["context"].item()
    planner.timed = memory["timed"].astype(int).tolist()
    planner.busiest = int(memory["busiest"].item())
    planner.learn([], planner.new_tally(), steps=0)  # which renews its estimates
