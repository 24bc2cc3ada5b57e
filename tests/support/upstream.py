"""SGLang in the tests' own process, and its Triton kernels wherever the release keeps them."""

import functools
import importlib
import os
import re
from unittest import mock

import pytest

from support.trees import INSTALLED


@functools.cache
def _modules():
    folders = ["srt/speculative", "srt/mem_cache", "srt/layers/attention/triton_ops", "kernels/ops"]
    modules = {}
    for file in sorted(file for folder in folders for file in (INSTALLED / folder).rglob("*.py")):
        module = ".".join(file.relative_to(INSTALLED.parent).with_suffix("").parts)
        for name in re.findall(r"^def (\w+)\(", file.read_text(), re.MULTILINE):
            if "double_sparsity" not in module:
                modules.setdefault(name, module)
    return modules


def imported(module):
    with mock.patch.dict(os.environ, SPECDIAL_CPU="1"):
        return importlib.import_module(module)


def kernel(*names):
    """The first of these names that the release has."""
    for name in filter(_modules().__contains__, names):
        return getattr(imported(_modules()[name]), name)
    pytest.skip(f"this release has no {names[0]}")
