"""Recovers a schedule of one entry from a `--config` file.

YAML reads an unquoted 16:3 as the base-60 number 963. SGLang passes that on as text and drops
`--config`, so only the command line and the file can tell it from a 963 that someone typed.
"""

import sys
from pathlib import Path

import yaml

FLAG = "--speculative-batch-schedule"


def typed_schedule(config: str, number: int) -> str | None:
    """The schedule in this YAML text, if YAML itself turns it into `number`."""
    made = yaml.safe_load(config)
    if not isinstance(made, dict):
        return None
    typed = yaml.load(config, yaml.BaseLoader)  # It leaves each value as it was typed.
    for key, value in made.items():
        is_schedule = f"--{key}".replace("_", "-") == FLAG
        if is_schedule and value == number and ":" in typed.get(key, ""):
            return str(typed[key])
    return None


def launched_schedule(number: int) -> str | None:
    """The same, for the `--config` file on this process's command line."""
    words = sys.argv[1:]
    overridden = any(word.startswith(FLAG) for word in words)
    if overridden or "--config" not in words[:-1]:
        return None
    path = Path(words[words.index("--config") + 1])
    try:
        return typed_schedule(path.read_text(), number)
    except (OSError, ValueError, yaml.YAMLError):  # then it is not a file that SGLang has read
        return None
