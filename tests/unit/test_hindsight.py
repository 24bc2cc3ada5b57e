"""What the host works out of lookup while speculation is off, against the device's own scan."""

from array import array

import torch
from hypothesis import given
from hypothesis import strategies as st

from specdial.control import hindsight
from specdial.control.lookup_yields import LENGTHS, RANGE_OF, LookupTally
from specdial.control.modes import FIRST_TRUST, LONGEST_TEXT
from specdial.runtime.lookup import scan
from specdial.runtime.lookup.texts import NO_TOKEN

PROMPT = list(range(100, 160))


def tally_of(*texts, span=LONGEST_TEXT):
    tally = LookupTally()
    hindsight.replay(texts, tally, FIRST_TRUST, span)
    return tally


def scanned(text):
    table = torch.full((1, 128), NO_TOKEN, dtype=torch.int32)
    table[0, : len(text)] = torch.tensor(text)
    zero, root = torch.zeros(1, dtype=torch.int64), torch.tensor([len(text) - 1])
    drafts = zero.new_empty(1, 0)
    query = scan.Query(zero.int(), zero, root, table[0, root], drafts, 1, 1, 100, 10)
    return int(scan.splice(table, query)[1][0, scan.MATCHED])


@given(st.lists(st.integers(0, 2), min_size=2, max_size=20), st.integers(1, 4))
def test_it_finds_a_match_as_long_as_the_scan_does(part, times):
    text = part * times
    matched, source = hindsight._longest_match(hindsight._searchable(text, []), len(text))
    assert matched == (scanned(text) and LENGTHS[RANGE_OF[scanned(text)]])
    assert text[source - matched : source] == text[len(text) - matched :] and source < len(text)


def test_an_answer_that_copies_counts_as_trusted_and_right():
    tally = tally_of((PROMPT, PROMPT[10:40]))
    assert tally.tokens == [hindsight.WINDOW] * 2
    assert tally.trusted.first == [1, 1] and tally.trusted.later[0] == tally.trusted.later[1] > 0


def test_a_match_that_misleads_counts_as_wrong():
    tally = tally_of((PROMPT, [*PROMPT[10:40], *range(hindsight.WINDOW)]))
    assert tally.trusted.first == [0, 1]
    assert tally.tokens == [1, hindsight.WINDOW]


def test_one_request_does_not_match_in_anothers_text():
    tally = tally_of((PROMPT, PROMPT), (range(30), PROMPT))
    assert tally.tokens == [hindsight.WINDOW, 2 * hindsight.WINDOW]


def test_a_prompt_that_repeats_itself_is_not_counted():
    assert tally_of((PROMPT * 2, []), (PROMPT * 2, PROMPT[:1])).tokens == [0, 0]


def test_it_reads_any_id_and_sglangs_arrays():
    prompt = array("q", [0xD800, 0xDC00, 151_000, 2**40 + 7, -1, *PROMPT])
    assert tally_of((prompt, prompt[:14])).tokens == [hindsight.WINDOW] * 2


def test_it_looks_no_further_back_than_the_device_does():
    text = ([*PROMPT, *[1] * 2048], PROMPT)
    assert tally_of(text).tokens == [hindsight.WINDOW] * 2
    assert tally_of(text, span=2048).tokens == [0, hindsight.WINDOW]


def test_long_texts_end_the_reading():
    long = ([1] * hindsight.MOST_TOKENS, PROMPT)
    assert tally_of(long, long).tokens[1] == hindsight.WINDOW
