"""The only code that knows SGLang's internals: one adapter for each generation of workers.

An adapter is a package with three entry modules: `cpu`, `launch` and `attach`. What two
generations have in common is in `common`.
"""

import importlib
from types import ModuleType

ADAPTERS = {
    "0.5.9": "two_workers",
    "0.5.12.post1": "two_workers",
    "0.5.23": "one_worker",
    "1.0.1": "one_worker",
}


def load(release: str, part: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{ADAPTERS[release]}.{part}")
