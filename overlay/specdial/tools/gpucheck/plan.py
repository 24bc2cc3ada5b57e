"""Works out which launches to check, from the command's flags and the SGLang release."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specdial.catalog import methods
from specdial.catalog.supported import RELEASES
from specdial.control import settings
from specdial.errors import SpecdialError
from specdial.numbers import whole_number
from specdial.tools.gpucheck.measure import CROWD
from specdial.vllm_config import spellings

DEFAULT = "default"  # whichever attention backend SGLang picks
ALGORITHM = "--speculative-algorithm"
DRAFT = "--speculative-draft-model-path"
NO_OVERLAP = "--disable-overlap-schedule"
TP_SIZE = ("--tp-size", "--tp", "--tensor-parallel-size")
POLICY = [settings.flag(field) for field in (*settings.FIELDS, settings.STATE, settings.LOOKUP)]
MAX_BATCH = settings.flag(settings.MAX_BATCH)
MAX_RUNNING = "--max-running-requests"
BLOCKS = ("DFLASH", "DSPARK")
# Those that have a random model. Plain EAGLE gets MTP's.
METHODS = {
    name: methods.named(name).label for name in ("EAGLE3", "NEXTN", "NGRAM", "STANDALONE", *BLOCKS)
}


class Flags:
    """The words that the user gave for the servers, each flag with its values."""

    def __init__(self, words: Sequence[str]) -> None:
        self.given: dict[str, list[str]] = {}
        values = None
        for word in spellings.gathered(words):
            if word.startswith("--"):
                name, equals, value = word.partition("=")
                values = self.given[name] = [value] if equals else []
            elif values is None:
                raise SpecdialError(f"{word} follows no flag. A model is given as --target MODEL.")
            else:
                values.append(word)

    def value(self, *names: str) -> str | None:
        return next((self.given[name][0] for name in names if self.given.get(name)), None)

    def number(self, *names: str) -> int:
        value = self.value(*names) or "1"
        number = whole_number(value, least=1)
        if number is None:
            raise SpecdialError(f"{names[0]} must be a whole number, 1 or more, not {value!r:.80}.")
        return number

    def words(self, speculative: bool) -> list[str]:
        """Those for the speculating servers alone, or the rest. The check sets the policy."""
        return [
            word
            for name, values in self.given.items()
            if name.startswith("--speculative-") == speculative and name not in POLICY
            for word in (name, *values)
        ]


class Launch(NamedTuple):
    algorithm: str
    backend: str
    worker: str | None  # None where the release has only one


@dataclass
class Plan:
    args: argparse.Namespace
    release: str

    def __post_init__(self) -> None:
        args = self.args
        self.flags = Flags(args.server_flags)
        self.two_workers = RELEASES[self.release].has_v1_worker
        self.imitated = args.device == "cpu" or args.dry_run  # so graphs are costly, and steps slow
        self.ranks = self.flags.number(*TP_SIZE)
        self.target = args.target or self.flags.value("--model-path", "--model")
        self.draft = args.draft or self.flags.value(DRAFT, "--speculative-draft-model")
        self.schedule = self._schedule()
        self.notes: list[str] = []
        if args.pairs < 1 or (self.draft and not self.target):
            raise SpecdialError("--pairs must be 1 or more, and --draft needs its --target.")
        if max(args.pairs, *args.batch_sizes) > 100_000:
            raise SpecdialError("--pairs and --batch-sizes take at most 100,000. Lower them.")
        if min(args.batch_sizes) < 1:
            raise SpecdialError("--batch-sizes must each be 1 or more.")
        if self.target and args.shape:
            raise SpecdialError("--shape is for a random model. Remove it, or --target.")
        if not self.target and "--speculative-config" in self.flags.given:
            raise SpecdialError("--speculative-config needs --target, the model that it is for.")
        if not self.target and self.ranks not in (1, 2, 4, 8):
            raise SpecdialError(
                f"The random models cannot be split over {self.ranks} ranks. Use --tp-size 1, 2, "
                "4 or 8, or a --target."
            )
        for name in POLICY[:2]:
            if name in self.flags.given:
                self.notes.append(f"{name} is not used: the check sets thresholds and auto itself.")
        self.running = max(CROWD, *args.batch_sizes)
        if MAX_RUNNING in self.flags.given:
            self.running = self.flags.number(MAX_RUNNING)
        self.batch_sizes = sorted({min(size, self.running) for size in args.batch_sizes})
        if max(args.batch_sizes) > self.running:
            self.notes.append(f"Steps are timed at up to {self.running} requests ({MAX_RUNNING}).")
        self.max_batch = self._max_batch()
        self.untimed: Sequence[str] = args.also  # Only their answers are checked.
        self.launches = self._launches()

    def _max_batch(self) -> int | None:
        """None leaves it to the server."""
        needed = max(CROWD, *self.batch_sizes)
        if MAX_BATCH not in self.flags.given:
            return needed if needed > CROWD else None
        if self.flags.number(MAX_BATCH) < needed:
            self.notes.append(f"{MAX_BATCH} is raised to {needed}, which the check needs.")
        return max(needed, self.flags.number(MAX_BATCH))

    def _schedule(self) -> settings.Schedule:
        text = self.flags.value(settings.flag(settings.SCHEDULE))
        try:
            schedule = settings.parse_schedule(text) if text else ()
        except settings.SettingsError as error:
            raise SpecdialError(str(error)) from None
        if schedule and schedule[-1][0] > CROWD:
            raise SpecdialError(
                f"The check runs a schedule with up to {CROWD} requests. Keep its sizes within "
                "that, or leave it out to check every depth."
            )
        return schedule

    def _algorithms(self) -> list[str]:
        given = (self.flags.value(ALGORITHM) or "").upper()
        if given in ("EAGLE3", "STANDALONE", "DFLASH") and self.target and not self.draft:
            raise SpecdialError(
                f"{given} needs a draft. Add --draft, or remove {ALGORITHM} for MTP."
            )
        if given and given not in (*METHODS, "EAGLE") and not self.target:
            raise SpecdialError(
                f"There is no random model for {given}. Use {', '.join(METHODS)}, or a --target."
            )
        if (
            given in BLOCKS
            and not self.target
            and (self.args.shape == "llama-8b" or self.ranks > 4)
        ):
            raise SpecdialError(
                f"The random model for {given} is tiny, for up to 4 ranks. Keep to that, or "
                "give a --target."
            )
        if given:
            return [given]
        if "--speculative-config" in self.flags.given:
            return ["--speculative-config"]
        if self.target:
            return ["EAGLE3" if self.draft else "NEXTN"]
        return ["EAGLE3", "NEXTN"] if self.args.shape in (None, "tiny") else ["EAGLE3"]

    def _workers(self, algorithm: str) -> Sequence[str | None]:
        asked = self.args.worker
        if not self.two_workers:
            if asked:
                raise SpecdialError(f"SGLang {self.release} has one worker. Remove --worker.")
            return [None]
        only_v1 = None
        if NO_OVERLAP in self.flags.given:
            only_v1 = NO_OVERLAP
        elif algorithm == "NGRAM":
            only_v1 = "n-gram"
        elif self.flags.number("--speculative-eagle-topk") > 1:
            only_v1 = "a tree"
        if not only_v1:
            return asked or ["v1", "v2"]
        reason = f"SGLang {self.release} serves {only_v1} with the v1 worker only"
        if "v2" in (asked or ()):
            raise SpecdialError(f"{reason}. Remove --worker v2.")
        if f"{reason}." not in self.notes:
            self.notes.append(f"{reason}.")
        return ["v1"]

    def _launches(self) -> list[Launch]:
        backends = self.args.backend or [DEFAULT, "flashinfer", "triton"]
        own = self.flags.value("--attention-backend")
        if not self.args.backend and (own or self.args.device == "cpu"):
            backends = [own or DEFAULT]
        first, *others = self._algorithms()
        pairs = [(first, backend) for backend in backends]
        pairs[1:1] = [(algorithm, backends[0]) for algorithm in (*others, *self.untimed)]
        return [Launch(*pair, worker) for pair in pairs for worker in self._workers(pair[0])]

    def plain_flags(self, launch: Launch, target: object) -> list[object]:
        args = self.args
        running = max(CROWD, *self.batch_sizes)
        # A small KV pool lets the servers share the device.
        flags: list[object] = ["--max-total-tokens", max(16384, 256 * running), "--sleep-on-idle"]
        flags += [MAX_RUNNING, running, "--device", args.device]
        if args.device == "cpu":
            flags += ["--dtype", "float32"]
        if self.imitated:
            name = "--cuda-graph-bs" if self.two_workers else "--cuda-graph-bs-decode"
            flags += [name, *sorted({*self.batch_sizes, CROWD})]
        flags += ["--model-path", target, *self.flags.words(speculative=False)]
        if launch.backend != DEFAULT:
            flags += ["--attention-backend", launch.backend]
        return flags

    def speculative_flags(self, launch: Launch, draft: object) -> list[object]:
        """Those of a server that always speculates. The user's come last, and so win."""
        flags: list[object] = []
        if launch.algorithm in BLOCKS:  # the draft's config has its size
            flags += [ALGORITHM, launch.algorithm]
        elif launch.algorithm != "--speculative-config":
            flags += [ALGORITHM, launch.algorithm, "--speculative-num-draft-tokens", 4]
            if launch.algorithm == "NGRAM":  # the default trie takes gigabytes
                flags += ["--speculative-ngram-capacity", 100_000]
            else:
                flags += ["--speculative-num-steps", 3, "--speculative-eagle-topk", 1]
        if draft:
            flags += [DRAFT, draft]
        if launch.worker == "v1":  # the plain server keeps overlap, so that its loss shows
            flags.append(NO_OVERLAP)
        if launch.algorithm in self.untimed:
            return flags
        return [*flags, *self.flags.words(speculative=True)]
