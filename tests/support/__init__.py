"""What the tests share. Nothing here replaces a part of SGLang, except to break it on purpose."""

import importlib.metadata
from pathlib import Path

from specdial.catalog.supported import RELEASES

REPO = Path(__file__).resolve().parents[2]
RELEASE = importlib.metadata.version("sglang")
HAS_V1 = RELEASES[RELEASE].has_v1_worker
OLDEST, *_, NEWEST = RELEASES
# Tests never name the newest release to pick it out, or the next one would skip them in silence.
since = RELEASES[RELEASE].since
