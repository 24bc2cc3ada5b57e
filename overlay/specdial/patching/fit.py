"""How a series suits a tree: which patches apply, and which features the tree then has."""

import re
from dataclasses import dataclass

from specdial.catalog.features import CORE, FEATURES
from specdial.catalog.supported import RELEASES, releases_with, version_key
from specdial.patching import diff
from specdial.patching.needs import REFUSED, Survey
from specdial.patching.series import Series, feature_of, shipped
from specdial.patching.symbols import Reader
from specdial.patching.tree import version_of

# Of the fingerprinted files. Edits to each file that we patch touch up to a fifth of them, and a
# new release changes more than half.
EDITED_SHARE = 0.25


@dataclass(frozen=True)
class Fit:
    series: Series
    version: str  # what the tree calls itself
    differing: list[str]  # core files that are not the release's
    conflicts: dict[str, str]  # by the name of each patch that is left out
    survey: Survey
    patched: dict[str, bytes]

    @classmethod
    def of(cls, series: Series, read: Reader, earlier: Survey | None = None) -> "Fit":
        """`read` gives the files without specdial's lines."""
        patched: dict[str, bytes] = {}
        conflicts = {}
        for name, patch in series.patches.items():
            try:
                patched |= diff.applied(patch, read)  # a file belongs to one patch
            except diff.ConflictError as conflict:
                conflicts[name] = str(conflict)
        survey = Survey.of(series.needs, read, earlier)
        return cls(
            series, version_of(read), series.differing_files(read), conflicts, survey, patched
        )

    @property
    def patches(self) -> dict[str, str]:
        every = self.series.patches.items()
        return {name: patch for name, patch in every if name not in self.conflicts}

    @property
    def is_untested(self) -> bool:
        # A version string never picks the series, but it can tell a small release from local edits.
        is_release = re.fullmatch(r"[\d.]+(post\d+)?", self.version) and self.version != "0.0.0"
        limit = 0 if is_release and self.version != self.series.release else EDITED_SHARE
        return len(self.differing) / len(self.series.fingerprints) > limit

    def problems_of(self, feature: str) -> list[str]:
        names = (
            name for name in self.conflicts if feature_of(self.series.patches[name]) == feature
        )
        conflicts = [self.conflicts[name] for name in names]
        return list(dict.fromkeys([*conflicts, *self.survey.unmet.get(feature, [])]))

    @property
    def warnings(self) -> list[str]:
        """An older tree may predate a setting that we refuse. A newer one may have renamed it."""
        ours, theirs = version_key(self.series.release)[:3], version_key(self.version)[:3]
        return self.problems_of(REFUSED) if any(theirs) and theirs < ours else []

    @property
    def problems(self) -> list[str]:
        """Those that refuse the whole tree."""
        return self.problems_of(CORE) + ([] if self.warnings else self.problems_of(REFUSED))

    @property
    def lost(self) -> dict[str, str]:
        """Why this tree lacks each feature that its series' release has."""
        return {name: summary(found) for name in FEATURES if (found := self.problems_of(name))}

    @property
    def lacking(self) -> dict[str, str]:
        never = RELEASES[self.series.release].lacking
        return {name: f"it does on {releases_with(name)}" for name in never} | self.lost


def summary(problems: list[str]) -> str:
    return problems[0] + (f", and {len(problems) - 1} more" if problems[1:] else "")


def nearest(read: Reader, earlier: Survey | None = None) -> Fit:
    """The series of the release that shares the most files with a tree.

    Another might have fewer conflicts, but only for want of a mend that this tree needs.
    """
    version = version_of(read)
    distance = {each: (each.edited_share(read), each.release != version) for each in shipped()}
    closest = (series for series in distance if distance[series] == min(distance.values()))
    fits = (Fit.of(series, read, earlier) for series in closest)
    return min(fits, key=lambda fit: (len(fit.problems), len(fit.lacking)))
