"""Gives the target and the draft each its own part of a weight update, or fails the update.

SGLang loads every update into both. That suits only a draft layer in the target's checkpoint: any
other draft fails on the target's shapes, or silently takes the tensors whose names it shares.

The draft's part is loaded first, within the target's call. If it failed after the target had
changed, SGLang would not flush the cache.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from specdial.catalog.supported import Release
from specdial.errors import SpecdialError
from specdial.runtime.weights.derived import Derived
from specdial.runtime.weights.draft_weights import DraftWeights
from specdial.wrapping import swapped, wrap

Runner = Any  # SGLang's ModelRunner
Outcome = tuple[bool, str]  # whether it succeeded, and a message
Together = Callable[[Callable[[], None]], None]  # runs a function on the same step on all ranks

FOLDER, PREFIX = "draft", "draft."  # how an update names the draft: on disk, and in a tensor's name
EAGLE_NAMES = ("midlayer.", "fc.")  # no target has these, so they need no prefix
NOTHING_TO_LOAD = (True, "Success")
BUCKET = "flattened_bucket"
FROM_DISK, FROM_IPC = "update_weights_from_disk", "update_weights_from_ipc"
FROM_TENSOR, FROM_GROUP = "update_weights_from_tensor", "update_weights_from_distributed"
RECEIVED = "load_weights_from_distributed"  # in place of FROM_GROUP, from 0.5.21 on
SESSION_END = "end_weight_update"


def route_updates(scheduler: Any, release: Release, together: Together) -> None:
    Updates(scheduler, release, together).attach()


def _draft_runners(worker: Any, drafter: Any) -> list[Runner]:
    """Multi-layer EAGLE has one for each layer."""
    if hasattr(worker, "weight_update_runners"):
        return [runner for _, runner in worker.weight_update_runners()]
    names = ("draft_runner", "draft_model_runner")  # v2's and v1's; n-gram has neither
    return [getattr(drafter, name) for name in names if hasattr(drafter, name)][:1]


def _updater(runner: Runner) -> Any:
    return getattr(runner, "weight_updater", runner)


def _names(tensors: Any, load_format: str | None) -> list[str]:
    if load_format == BUCKET:
        return [entry.name for entry in tensors["metadata"]]
    return [name for name, _ in tensors]


def _part(tensors: Any, load_format: str | None, names: dict[str, str]) -> Any:
    """The tensors that `names` has, under the names that it gives them."""
    if load_format != BUCKET:
        return [(names[name], tensor) for name, tensor in tensors if name in names]
    entries = (entry for entry in tensors["metadata"] if entry.name in names)
    renamed = [dataclasses.replace(entry, name=names[entry.name]) for entry in entries]
    return {**tensors, "metadata": renamed}


def _attempt(load: Callable[[], Outcome]) -> Outcome:
    """An error that reached the scheduler would end the server."""
    try:
        return load()
    except Exception as error:  # loaders and file formats raise every kind
        return False, f"{type(error).__name__}: {error}"


class Updates:
    def __init__(self, scheduler: Any, release: Release, together: Together) -> None:
        worker = scheduler.draft_worker
        drafter = getattr(worker, "draft_worker", None) or worker
        self.scheduler, self.together = scheduler, together
        self.layers = _draft_runners(worker, drafter)
        self.target, self.draft = scheduler.tp_worker.model_runner, next(iter(self.layers), None)
        self.kind = type(_updater(self.target))
        self.load_tensors = getattr(self.kind, FROM_TENSOR)  # SGLang's own
        self.selector = "all"  # of the request in hand
        self.own: DraftWeights | None = None  # if the draft has a checkpoint of its own
        self.left_out: tuple[str, ...] = ()  # the routes on which SGLang forgets an MTP draft
        if self.draft is None:
            return
        self.derived = Derived(self.target, self.draft, worker)
        same_files = self.draft.model_config.model_path == self.target.model_config.model_path
        if not (same_files or re.search("NextN|MTP", type(self.draft.model).__name__)):
            self.own = DraftWeights(self.target, self.draft)
        elif release.since("0.5.12"):
            self.left_out = (FROM_GROUP,)
        else:
            self.left_out = (FROM_GROUP, FROM_DISK, FROM_IPC)

    def attach(self) -> None:
        """Wraps classes, since SGLang's instances are frozen."""
        sessions = hasattr(self.kind, SESSION_END)
        wrap(self.kind, FROM_DISK, self._from_disk)
        wrap(self.kind, FROM_TENSOR, self._from_memory)
        wrap(self.kind, FROM_IPC, self._from_ipc)
        if sessions:
            from sglang.srt.managers.scheduler_components import weight_updater

            wrap(self.kind, RECEIVED, self._from_memory)
            wrap(weight_updater.SchedulerWeightUpdaterManager, "_select_runners", self._select)
        else:
            wrap(self.kind, FROM_GROUP, self._from_group)
        # A session's end follows all its buckets, and any transport that writes weights itself.
        endings = (SESSION_END,) if sessions else (FROM_TENSOR, FROM_GROUP)
        for name in (FROM_DISK, FROM_IPC, *endings) if self.draft else ():
            wrap(self.kind, name, self._then_renew)

    def _select(self, stock: Any, manager: Any, selector: str = "all") -> Any:
        self.selector = selector
        return stock(manager, selector)

    def _then_renew(self, stock: Any, *args: Any, **options: Any) -> Any:
        """Also after a failure, which may have changed some weights."""
        try:
            return stock(*args, **options)
        finally:
            self.together(self.derived.renew)

    def _is_target(self, updater: Any) -> bool:
        return updater is _updater(self.target)

    def _from_disk(self, stock: Any, updater: Any, *args: Any, **options: Any) -> Any:
        path, load_format = args
        folder = Path(path, FOLDER)
        has_folder = self.draft is not None and folder.is_dir()
        if not self._is_target(updater):
            return NOTHING_TO_LOAD if self.own or has_folder else stock(updater, *args, **options)
        if has_folder:
            loaded, message = _attempt(lambda: self._draft_from_disk(stock, folder, load_format))
            if not loaded:
                failure = f"The draft in {folder} did not load, so the target is as it was"
                return False, f"{failure}: {message}"
        outcome = stock(updater, *args, **options)
        if has_folder or FROM_DISK not in self.left_out or not outcome[0]:
            return outcome
        loaded, message = _attempt(lambda: stock(_updater(self.draft), *args))
        if loaded:
            return outcome
        self.scheduler.flush_cache()
        return False, f"The target was updated, but its MTP layer was not: {message}"

    def _draft_from_disk(self, stock: Any, folder: Path, load_format: str) -> Any:
        if self.own is None:
            outcomes = (stock(_updater(each), str(folder), load_format) for each in self.layers)
            return next((outcome for outcome in outcomes if not outcome[0]), NOTHING_TO_LOAD)
        names = list(filter(self.own.owns, self.own.names_in(str(folder), load_format)))
        if unknown := self.own.unknown(names):
            return False, unknown
        self.derived.read_mask(folder)
        return stock(_updater(self.draft), str(folder), load_format, self.own.owns)

    def _from_memory(self, stock: Any, updater: Any, named_tensors: Any, **options: Any) -> Any:
        load_format = options.get("load_format")
        if self.own and not self._is_target(updater) and self.selector != "draft":
            return NOTHING_TO_LOAD
        try:
            names = self._after_the_drafts_part(named_tensors, load_format)
        except SpecdialError as error:
            return False, str(error)
        if not names:
            return NOTHING_TO_LOAD
        return stock(updater, _part(named_tensors, load_format, names), **options)

    def _after_the_drafts_part(self, tensors: Any, load_format: str | None) -> dict[str, str]:
        """Loads the draft's tensors, or raises SpecdialError. Returns the names of the others."""
        names = _names(tensors, load_format)
        marks = (PREFIX, *EAGLE_NAMES) if self.own else PREFIX
        all_of_them = self.own and self.selector == "draft"
        drafts = {name: name.removeprefix(PREFIX) for name in names}
        drafts = {
            name: own for name, own in drafts.items() if all_of_them or name.startswith(marks)
        }
        others = {name: name for name in names if name not in drafts}
        if not drafts:
            return others
        first = next(iter(drafts))
        if self.own is None:
            why = "has its draft in the target's checkpoint, so use that checkpoint's names"
            raise _refusal(f"This server {why if self.draft else 'has no draft model'}: {first}.")
        if self.selector == "target":
            raise _refusal(f'{first} is for the draft, but the selector is "target".')
        drafts = {name: own for name, own in drafts.items() if self.own.owns(own)}
        if not (drafts or others):
            raise _refusal(f"The draft uses the target's tensor in place of {first}. Leave it out.")
        custom = load_format not in (None, BUCKET, "direct")  # such a loader has its own names
        if not custom and (unknown := self.own.unknown(drafts.values(), load_format == "direct")):
            raise _refusal(unknown)
        if drafts:
            self._into_the_draft(_part(tensors, load_format, drafts), load_format)
        return others

    def _into_the_draft(self, tensors: Any, load_format: str | None = None) -> None:
        draft = _updater(self.draft)
        loaded, message = _attempt(lambda: self.load_tensors(draft, tensors, load_format))
        if not loaded:
            raise SpecdialError(
                f"The draft may be partly updated, and the target has none of these tensors: "
                f"{message}"
            )

    def _from_group(self, stock: Any, updater: Any, *args: Any, **options: Any) -> Any:
        return self._while_splitting(FROM_GROUP, lambda: stock(updater, *args, **options))

    def _from_ipc(self, stock: Any, updater: Any, *args: Any, **options: Any) -> Any:
        if self._is_target(updater):
            return self._while_splitting(FROM_IPC, lambda: stock(updater, *args, **options))
        return NOTHING_TO_LOAD if self.own else stock(updater, *args, **options)

    def _while_splitting(self, route: str, update: Callable[[], Outcome]) -> Outcome:
        """On these routes the target receives the tensors itself, and reports any error."""
        stock = self.target.model.load_weights

        def load_weights(weights: Iterable[tuple[str, Any]]) -> Any:
            tensors = list(weights)
            names = self._after_the_drafts_part(tensors, None)
            if route in self.left_out:
                self._into_the_draft(tensors)
            return stock(_part(tensors, None, names)) if names else None

        with swapped(self.target.model, load_weights=load_weights):
            return update()


def _refusal(reason: str) -> SpecdialError:
    return SpecdialError(f"None of these tensors was loaded. {reason}")
