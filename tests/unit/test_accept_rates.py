"""The count of proposed drafts that travels in a request's histogram."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from specdial.control.load import Load
from specdial.runtime.base import Step
from specdial.runtime.requests.accept_rates import ProposedDrafts, recount

WIDTHS = {0: 1, 1: 2, 3: 4, 7: 64}
# A depth, and the drafts that are accepted, or None if SGLang leaves the request out of its count.
STEPS = st.tuples(st.sampled_from([1, 3, 7]), st.none() | st.integers(0, 1))


@given(st.lists(STEPS))
def test_a_reply_counts_the_drafts_of_each_verify(steps):
    histogram, proposed = [], ProposedDrafts(WIDTHS, 3)
    request = SimpleNamespace(spec_correct_drafts_histogram=histogram)
    steps = [(3, 1), *steps]
    for depth, accepted in steps:
        for each in (0, depth):
            proposed.expect(Step(each, False, Load(1, 1)), [request])
        if accepted is not None:
            histogram += [0] * (accepted + 1 - len(histogram))
            histogram[accepted] += 1

    reply = {"spec_correct_drafts_histogram": histogram, "spec_num_proposed_drafts": -1}
    recount(reply)
    counted = [(depth, accepted) for depth, accepted in steps if accepted is not None]
    drafts, right = sum(WIDTHS[depth] - 1 for depth, _ in counted), sum(n for _, n in counted)
    assert reply == {
        "spec_correct_drafts_histogram": [len(counted) - right, right],
        "spec_num_proposed_drafts": drafts,
        "spec_accept_rate": right / drafts,
        "spec_accept_length": 1 + right / len(counted),
    }
