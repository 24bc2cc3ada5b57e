"""The only code that knows SGLang's internals: one adapter for each generation of workers.

An adapter is a package with three entry modules: `cpu`, `launch` and `attach`.
"""

import importlib
from types import ModuleType

ADAPTERS = {"0.5.9": "two_workers"}


def load(release: str, part: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{ADAPTERS[release]}.{part}")
