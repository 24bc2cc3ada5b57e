"""Imported once by the fork server, so that each test server skips half a minute of imports."""

import os

from specdial.tools.server import CPU_ENVIRONMENT

os.environ.update(CPU_ENVIRONMENT, TOKENIZERS_PARALLELISM="false")
os.environ.pop("TRITON_INTERPRET", None)

import sglang.srt.entrypoints.http_server
import sglang.srt.models.registry  # noqa: F401
