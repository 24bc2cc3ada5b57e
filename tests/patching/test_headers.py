"""Each patch names its feature, and each fix-* patch says which releases need it."""

import email
import re

import pytest

from specdial.catalog.features import CORE, FEATURES
from specdial.catalog.supported import RELEASES, version_key
from specdial.patching import diff
from specdial.patching.series import shipped
from specdial.patching.tree import Tree
from specdial_dev.patching.refresh import lender_of
from support import trees

SHIPPED = shipped()
FIXES = [
    pytest.param(series, name, id=f"{series.release}-{name}")
    for series in SHIPPED
    for name, file in series.files.items()
    if name.startswith("fix-") and file.parent == series.folder
]


def added_lines(hunk):
    return [line for line in hunk.after if line not in hunk.before]


@pytest.mark.once
@pytest.mark.parametrize(("series", "name"), FIXES)
def test_a_fix_says_when_it_can_go(series, name):
    header = email.message_from_string(series.patches[name])
    fixed_in, condition = header["Fixed-In"], header["Remove-When"]
    assert bool(fixed_in) != bool(condition), "give either Fixed-In or Remove-When"
    if condition:
        assert name in SHIPPED[-1].patches, "the newest release does without it: give Fixed-In"
        return
    later = {one.release: one for one in SHIPPED[SHIPPED.index(series) + 1 :]}
    assert fixed_in in later, "Fixed-In names a later supported release"
    still_added = [added_lines(hunk) for hunk in later[fixed_in].hunks]
    hunks = [hunk for hunk in diff.parse(series.patches[name]) if added_lines(hunk) in still_added]
    assert hunks == [], f"{fixed_in} is still patched for this"


@pytest.mark.once
@pytest.mark.parametrize("series", SHIPPED, ids=lambda series: series.release)
def test_each_patch_has_a_feature_and_files_of_its_own(series):
    headers = map(email.message_from_string, series.patches.values())
    assert {header["Feature"] for header in headers} <= {CORE, *FEATURES}
    by_patch = [{hunk.path for hunk in diff.parse(text)} for text in series.patches.values()]
    assert sum(map(len, by_patch)) == len(set().union(*by_patch))
    assert set(series.folder.glob("*.patch")) <= set(series.files.values())


@pytest.mark.once
@pytest.mark.parametrize(("series", "name"), FIXES)
def test_no_release_of_the_same_adapter_is_left_without_a_fix(series, name):
    """Unless it lies before the header's Broken-In, or from its Fixed-In on."""
    header = email.message_from_string(series.patches[name])
    first, end = version_key(header["Broken-In"] or "0"), version_key(header["Fixed-In"] or "99")
    kin = (s for s in SHIPPED if RELEASES[s.release].adapter == RELEASES[series.release].adapter)
    affected = (each for each in kin if first <= version_key(each.release) < end)
    lines = {line for hunk in diff.parse(series.patches[name]) for line in added_lines(hunk)}
    for each in affected:  # A file belongs to one patch, so the lines may be in another there.
        elsewhere = any(lines.intersection(added_lines(hunk)) for hunk in each.hunks)
        assert name in each.patches or elsewhere, each.release


def test_a_patch_that_a_later_series_has_is_borrowed(tree):
    series = trees.SERIES
    own = [name for name, file in series.files.items() if file.parent == series.folder]
    assert [name for name in own if lender_of(series, name, series.patches[name], Tree(tree))] == []


@pytest.mark.once
def test_every_series_declares_the_same_flags_and_acts_on_them():
    def flags(series):
        text = series.patches["flags.patch"]
        declared = re.findall(r"^\+    (speculative_\w+):", text, re.MULTILINE)
        read = re.findall(r"^\+.*(?:args|self)\.(speculative_\w+)", text, re.MULTILINE)
        return sorted(declared), set(read)

    assert [each.release for each in SHIPPED if flags(each) != flags(SHIPPED[-1])] == []
