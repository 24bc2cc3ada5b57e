"""The launches that cannot verify more tokens than they were asked to."""

import copy
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.inkling import InklingModelConfig

from specdial.releases.common import dispatch, launch
from specdial.releases.common.kv_forecast import window_request_bytes

MEGAKERNEL = "enable_nvidia_megakernel"
WHOLE_STEP_KERNELS = (MEGAKERNEL, "enable_amd_monokernel")  # each is built for one width


def is_hybrid(server_args: Any) -> bool:
    """A hybrid (Mamba) model keeps a state for every draft token of every possible request."""
    # A copy, since it keeps SGLang's answer. GigaChat's could not be pickled for the schedulers.
    target = copy.copy(model_config_of(server_args))
    return is_inkling(target) or mambaish_config(target) is not None


def is_inkling(target: Any) -> bool:
    """SGLang cannot be asked about its states until the arguments are published."""
    return isinstance(target.hf_text_config, InklingModelConfig)


def has_room_for_width(server_args: Any, args: Any) -> bool:
    """False where the draft has no more to give, or fewer requests would run at once."""
    if launch.is_layered(args) or not launch.has_lower_depths(args):
        return False
    return not (is_hybrid(server_args) or has_buffers_by_request(server_args, args))


def has_buffers_by_request(server_args: Any, args: Any) -> bool:
    """Whether SGLang sizes a large one by the cap on requests times the width of a verify."""
    if dispatch.room(args) or window_request_bytes(args, model_config_of(server_args)):
        return True
    return any(getattr(args, field, False) for field in WHOLE_STEP_KERNELS)
