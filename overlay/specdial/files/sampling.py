"""A logged request's sampling settings, as the sampling_params that SGLang accepts."""

import math
from collections.abc import Mapping
from typing import Any

from specdial.files.cells import EITHER_WAY, Column, Numbers
from specdial.files.corpora import fields_of
from specdial.files.sheets import Sheet
from specdial.files.text import Omissions
from specdial.numbers import number_or_nan

# By SGLang's names: the least and the most, which are ints where the value must be one.
RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0.0, 1000.0),
    "top_p": (0.0, 1.0),
    "top_k": (-1, 10**9),
    "min_p": (0.0, 1.0),
    "frequency_penalty": (-2.0, 2.0),
    "presence_penalty": (-2.0, 2.0),
    "repetition_penalty": (0.01, 2.0),
    "max_new_tokens": (0, 10**9),
}
# Of two the later counts, so a request's own limit goes before a load generator's length.
LENGTH_KEYS = (
    *("output_length", "output_len", "output_tokens", "output_tokens_count"),
    *("max_new_tokens", "max_tokens", "max_completion_tokens", "max_output_tokens"),
)
COUNTS = (*LENGTH_KEYS, "top_k", "n")
NESTS = ("parameters", "extra", "extra_body", "sampling_params")
# These change an answer too, so leaving one out is worth a warning.
NOT_REPLAYED = (
    *("response_format", "json_schema", "regex", "ebnf", "structured_outputs", "logit_bias"),
    *("min_tokens", "min_new_tokens", "ignore_eos", "stop_token_ids", "chat_template_kwargs"),
    "reasoning_effort",
)


def counts_of(sheet: Sheet) -> dict[str, dict[str, float]]:
    """The value of each cell in the columns of whole numbers, where 2.000 may be thousands."""
    names = [name for name in sheet.names if name in RANGES or name in COUNTS]
    if not set(names) & set(COUNTS):
        return {}
    indices = [sheet.column(name) for name in names]
    rows = [([row[index] for index in indices], line) for row, line in sheet.rows()]
    columns = [
        Column(name, [row[index] for row, _ in rows], lambda at: sheet.place(rows[at][1]))
        for index, name in enumerate(names)
    ]
    numbers = Numbers(columns, sheet.delimiter)
    # No other setting reaches a thousand, so a mark in one is a decimal mark.
    fractions = "".join(
        cell for each in columns if each.header not in COUNTS for cell in each.cells
    )
    numbers.mark = numbers.mark or next((mark for mark in ",." if mark in fractions), None)
    return {
        each.header: {
            cell: count
            for cell, count in zip(each.cells, numbers.counts(each), strict=True)
            if count % 1 == 0 and cell.strip()
        }
        for each in columns
        if each.header in COUNTS
    }


def sampling_of(fields: Mapping[str, Any], place: str, omitted: Omissions) -> dict[str, Any]:
    if len(fields) == 1:
        return {}
    given = dict(fields)
    for key in NESTS:
        given |= fields_of(fields.get(key))
    if lengths := [given[key] for key in LENGTH_KEYS if given.get(key) not in (None, "")]:
        given["max_new_tokens"] = lengths[-1]
    settings: dict[str, Any] = {}
    # A bad setting does not cost the prompt: in a data set, "temperature" may mean anything.
    for key, (least, most) in RANGES.items():
        if given.get(key) in (None, ""):
            continue
        if (number := _number(given[key], least, most)) is not None:
            settings[key] = number
        else:
            kind = "a whole number" if isinstance(most, int) else "a number"
            omitted.add(f"the setting {key}, which must be {kind} from {least} to {most:,}", place)
    # Other servers take these two zeros, which SGLang refuses.
    if settings.get("top_k") == 0:
        settings["top_k"] = -1
    if settings.get("top_p") == 0:
        settings.update(top_p=1.0, top_k=1)
    if stop := given.get("stop"):
        stops = stop if isinstance(stop, list) else [stop]
        if all(isinstance(each, str) for each in stops):
            settings["stop"] = stops
        else:
            omitted.add("the setting stop, which must be text or a list of it", place)
    for key in filter(given.get, NOT_REPLAYED):
        omitted.add(f"the setting {key}", place)
    if isinstance(given.get("n"), int | float) and given["n"] > 1:
        omitted.add("the setting n", place)
    if isinstance(given.get("sampling_params"), list):
        omitted.add("a list of sampling_params", place)
    return settings


def _number(value: Any, least: float, most: float) -> float | None:
    is_whole = isinstance(most, int)
    number = math.nan
    if type(value) in (int, float) and abs(value) <= 10**9:
        number = value
    elif isinstance(value, str) and not (is_whole and EITHER_WAY.fullmatch(value.strip())):
        # It is a sheet's cell, which may have a decimal comma.
        number = number_or_nan(value if is_whole else value.replace(",", "."))
    if not least <= number <= most or (is_whole and number % 1):
        return None
    return int(number) if is_whole else float(number)
