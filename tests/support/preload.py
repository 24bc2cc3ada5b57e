"""Imported once by the fork server, so that each test server skips half a minute of imports."""

import atexit
import gc
import importlib
import os

from specdial.tools.server import CPU_ENVIRONMENT

os.environ.update(CPU_ENVIRONMENT, TOKENIZERS_PARALLELISM="false")
os.environ.pop("TRITON_INTERPRET", None)

# SGLang collects garbage several times as it starts. Going through all that these imports made
# would take half of a tiny server's start, and a good part of the imports' own time.
gc.disable()
importlib.import_module("sglang.srt.entrypoints.http_server")
importlib.import_module("sglang.srt.models.registry")
gc.freeze()
gc.enable()
atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked
