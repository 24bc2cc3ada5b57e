"""What the tests share. Nothing here replaces a part of SGLang, except to break it on purpose."""

import importlib.metadata
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
RELEASE = importlib.metadata.version("sglang")
HAS_V1 = RELEASE in ("0.5.9", "0.5.12.post1")
