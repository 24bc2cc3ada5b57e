"""One record for each supported release of SGLang. No torch, and no SGLang."""

import re
from dataclasses import dataclass, replace

from specdial.catalog import features, methods
from specdial.catalog.loaders import DEEPSEEK, EAGLE31_FLAGS, Loader


def version_key(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


@dataclass(frozen=True)
class Release:
    version: str
    adapter: str  # a package in `releases`, named after the release that it was written for
    loader: Loader  # how it reads a draft's checkpoint
    lacks: tuple[str, ...] = ()  # features, beside those of the methods that it does not switch

    @property
    def lacking(self) -> list[str]:
        return [
            name
            for name, feature in features.FEATURES.items()
            if name in self.lacks
            or not all(self.switches(methods.named(each)) for each in feature.algorithms)
        ]

    @property
    def drivers(self) -> dict[str, str]:
        """Of every method, by the name of the worker's class."""
        return methods.workers_of(self.adapter)

    def switches(self, method: methods.Method) -> bool:
        return self.adapter in method.drivers and self.since(method.since or self.version)

    @property
    def has_v1_worker(self) -> bool:
        return not self.since("0.5.19")

    def since(self, version: str) -> bool:
        """Whether it is that release or a later one. What holds for the newest is then taken to
        hold for the next, until a test shows that it doesn't."""
        order = list(RELEASES)
        return order.index(self.version) >= order.index(version)


_FIRST, _SECOND = "sglang_0_5_9", "sglang_0_5_23"
_BEFORE_1_0 = (features.LOOKUP, features.LORA_RUNNERS, features.LAYERED, features.PIPELINE)
_BEFORE_0_5_23 = (*_BEFORE_1_0, "replay-ssm", features.LORA)
_WITH_V1 = (*_BEFORE_0_5_23, features.CUT_FILL)
_LOADER_0_5_9 = Loader(
    "0.5.9",
    general=False,
    stock_flags=frozenset(),
    latent_flags=frozenset(),
    guesses_taps=False,
    last_tap=(),
)
_LOADER_0_5_12 = Loader(
    "0.5.12",
    stock_flags=EAGLE31_FLAGS,
    latent_flags=frozenset(),
    guesses_taps=False,
    last_tap=("Gemma",),
    graphs_fit_taps=False,
)

# Oldest first.
RELEASES = {
    release.version: release
    for release in (
        Release("0.5.9", _FIRST, _LOADER_0_5_9, _WITH_V1),
        Release("0.5.12", _FIRST, _LOADER_0_5_12, _WITH_V1),
        Release("0.5.12.post1", _FIRST, replace(_LOADER_0_5_12, release="0.5.12.post1"), _WITH_V1),
        *(
            Release(each, _SECOND, Loader(each), _BEFORE_0_5_23)
            for each in ("0.5.19", "0.5.20", "0.5.21", "0.5.22")
        ),
        Release("0.5.23", _SECOND, Loader("0.5.23"), _BEFORE_1_0),
        Release(
            "1.0.1", _SECOND, Loader("1.0.1", last_tap=(*Loader.last_tap, "MiniCPM5", *DEEPSEEK))
        ),
    )
}
# Each begins a run of releases that are not supported, which no range in the table may span.
_GAPS = ("0.5.10", "0.5.13")
LOADERS = {version: release.loader for version, release in RELEASES.items()}


def feature_table() -> list[tuple[str, str]]:
    lacks = {version: each.lacking for version, each in RELEASES.items()}
    lacks |= {version: list(features.FEATURES) for version in _GAPS}
    return features.table({version: lacks[version] for version in sorted(lacks, key=version_key)})


def releases_with(feature: str) -> str:
    label = features.FEATURES[feature].label
    return next(versions for labels, versions in feature_table() if label in labels.split("; "))
