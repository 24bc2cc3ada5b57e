"""Connects one server's `auto` to its `--speculative-auto-state`."""

import os
import platform
from typing import TYPE_CHECKING, Any

import torch

from specdial.control.settings import STATE
from specdial.releases.common import launch
from specdial.runtime.reports.state_file import StateFile

if TYPE_CHECKING:
    from specdial.releases.common.attach import BaseAttachment


def attach(attached: "BaseAttachment") -> str | None:
    """On all ranks at once. Returns what became of the file, for the status."""
    path, switch, group = getattr(attached.spec, STATE), attached.switch, attached.group
    if path is None:
        return None
    outcome = None
    if group.rank_in_group == 0:  # its timings make the plans
        file = StateFile(path, key(attached))
        outcome = file.load(switch.learner.planner)
        file.on_save = lambda failure: attached.facts.update(auto_state=failure or outcome)
        switch.learner.on_learning = file.keep
    switch.plan_again()
    shared: str = group.broadcast_object(outcome)
    return shared


def key(attached: "BaseAttachment") -> dict[str, str]:
    args, target = attached.preview.args, attached.preview.target
    widths = attached.switch.widths
    parts: dict[str, tuple[Any, ...]] = {
        "model": (args.model_path, args.revision, target.dtype, target.quantization),
        "draft": (args.speculative_algorithm, args.speculative_draft_model_path),
        "range of depths": tuple(
            f"{depth}:{widths[depth]}" for depth in attached.switch.learner.planner.depths
        ),
        "hardware": (_hardware(args.device),),
        "parallel layout": (
            f"tp {args.tp_size}",
            f"attention dp {launch.attention_ranks(args)}",
            f"ep {args.ep_size}",
            f"nodes {args.nnodes}",
            args.moe_a2a_backend,
        ),
        "SGLang release": (attached.release.version, attached.facts["worker"]),
        "attention": (
            launch.decode_backend(args),
            launch.verify_backend(args),
            args.kv_cache_dtype,
        ),
        "way of stepping": (
            "graphs" if attached.has_graphs else "eager",
            "no overlap" if args.disable_overlap_schedule else "overlap",
        ),
    }
    return {
        name: ", ".join(str(value) for value in values if value is not None)
        for name, values in parts.items()
    }


def _hardware(device: str) -> str:
    if device == "cpu":
        return f"{platform.machine()}, {os.cpu_count()} cores"
    return str(torch.get_device_module(device).get_device_name())
