"""Lets SGLang's real scheduler and workers run on a CPU. Knows nothing of switching."""
