"""Connects one server's `auto` to its `--speculative-auto-state`."""

import os
import platform
from collections.abc import Callable
from typing import Any

import torch

from specdial.control.settings import STATE
from specdial.control.switch import Switch
from specdial.releases.common import launch
from specdial.releases.common.preview import Preview
from specdial.runtime.base import Group
from specdial.runtime.reports.state_file import StateFile


def attach(
    preview: Preview, release: str, switch: Switch, group: Group, note: Callable[[str], None]
) -> None:
    """On all ranks at once. `note` is told what became of the file, and of each save."""
    path = getattr(preview.args, STATE)
    if path is None:
        return
    outcome = ""
    if group.rank_in_group == 0:  # its timings make the plans
        file = StateFile(path, key(preview, release, switch))
        outcome = file.load(switch.learner.planner)
        file.on_save = lambda failure: note(failure or outcome)
        switch.learner.on_learning = file.keep
    switch.plan_again()
    note(group.broadcast_object(outcome))


def key(preview: Preview, release: str, switch: Switch) -> dict[str, str]:
    args, target, widths = preview.args, preview.target, switch.widths
    parts: dict[str, tuple[Any, ...]] = {
        "model": (args.model_path, args.revision, target.dtype, target.quantization),
        "draft": (preview.method_name, args.speculative_draft_model_path),
        "range of depths": tuple(
            f"{depth}:{widths[depth]}" for depth in switch.learner.planner.modes if depth in widths
        ),
        "hardware": (_hardware(args.device),),
        "parallel layout": (
            f"tp {args.tp_size}",
            f"attention dp {launch.attention_ranks(args)}",
            f"ep {args.ep_size}",
            f"nodes {args.nnodes}",
            args.moe_a2a_backend,
        ),
        "SGLang release": (release, preview.worker),
        "attention": (
            launch.decode_backend(args),
            launch.verify_backend(args),
            args.kv_cache_dtype,
        ),
        "way of stepping": (
            "graphs" if preview.graph_sizes else "eager",
            "no overlap" if args.disable_overlap_schedule else "overlap",
            f"LoRA by {args.lora_backend}" if args.enable_lora else None,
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
