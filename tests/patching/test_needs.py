"""`patches/needs/` has the names of SGLang's that the overlay uses, so no rename goes unseen."""

import ast
import functools
import re

import pytest

from specdial.catalog.features import CORE, FEATURES
from specdial.catalog.supported import RELEASES
from specdial.errors import SpecdialError
from specdial.patching import needs, symbols
from specdial.patching.patcher import plan_apply
from specdial.patching.series import needs_of
from specdial.patching.tree import Tree
from specdial_dev.patching import usage
from support.trees import INSTALLED

ADAPTERS = sorted({release.adapter for release in RELEASES.values()})
EVERY_NEED = [need for adapter in ADAPTERS for need in needs_of(adapter)]
# What looks like a name of SGLang's, but none of its classes declares.
UNDECLARED = {
    *("speculative_config", "speculative_skip_draft_check", "speculative_skip_self_check"),  # ours
    "_resolved_overrides",  # SGLang adds it to the arguments
    *("__dict__", "__file__", "get", "items", "bind_to_random_port"),  # other libraries'
}

SOURCE = b"""
from sglang.other import Base, moved
from sglang.star import *
if TYPE_CHECKING:
    from sglang.other import only_for_types

def plain(first, second=1, *, named=2): ...
def demanding(first, *, named): ...
def anything(*args, **kwargs): ...

@dataclass
class Fields(Base):
    declared: int = 0

class Child(Base):
    @staticmethod
    def static(first): ...
    def prepare(self):
        if self.ready:
            self.left, self.right = 1, 2
"""
OTHER = b"""
class Base:
    def __init__(self, size): ...
    def inherited(self, batch): ...
def moved(first): ...
only_for_types = starred = 1
"""
FILES = {"main.py": SOURCE, "other.py": OTHER, "star/__init__.py": b"from ..other import starred"}


@pytest.mark.once
@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("main.py: plain(first) plain(_, second, named=) plain(second=, first=)", None),
        ("main.py: anything(one, two=) demanding(first, ...) moved(first) starred", None),
        ("main.py: Fields(declared=) Child(size) gone|plain", None),
        ("main.py Child: inherited(batch) static(first) right", None),
        ("main.py: plain(second)", "plain takes first where specdial passes second"),
        ("main.py: plain(first, second, named)", "plain does not take named"),
        ("main.py: moved(first, extra=)", "moved does not take extra"),
        ("main.py: demanding(first)", "demanding also requires named"),
        ("main.py: Fields(size=)", "Fields does not take size"),
        ("main.py: Child()", "Child also requires size"),
        ("main.py: only_for_types", "only_for_types is gone"),
        ("main.py Child: ready", "Child.ready is gone"),
        ("main.py Fields: right", "Fields.right is gone"),
    ],
)
def test_a_call_has_to_fit_and_a_signature_need_not_be_equal(line, problem):
    survey = needs.Survey.of(list(needs.parse(f"[eagle]\n{line}")), FILES.get)
    assert survey.unmet == ({"eagle": [f"main.py: {problem}"]} if problem else {})


@pytest.mark.once
def test_a_section_may_be_for_some_releases_and_for_several_features():
    first, second = needs.parse("[dflash,dspark from 0.5.12 before 1.0.1]\na.py:  # why\n  name")
    assert (first.feature, second.feature, second.names) == ("dflash", "dspark", ("name",))
    releases = ("0.5.9", "0.5.12", "0.5.12.post1", "1.0.1")
    assert [first.is_for(release) for release in releases] == [False, True, True, False]
    with pytest.raises(SpecdialError, match=r"a\.py name"):
        list(needs.parse("[core]\na.py name"))


@pytest.mark.once
def test_a_survey_is_kept_only_while_its_files_and_needs_are_the_same():
    listed = list(needs.parse("[core]\nmain.py Child: inherited"))
    survey = needs.Survey.of(listed, FILES.get)
    assert needs.Survey.of(listed, {**FILES, "unread.py": b""}.get, survey) is survey
    assert needs.Survey.of(listed, {**FILES, "other.py": b""}.get, survey).unmet
    assert needs.Survey.of(list(needs.parse("[core]\nmain.py: gone")), FILES.get, survey).unmet


def test_this_release_meets_every_need_of_its_features():
    fit = plan_apply(Tree(INSTALLED)).fit
    assert (fit.survey.unmet, fit.conflicts) == ({}, {}), "Use [feature from A before B]."


@pytest.mark.once
def test_each_need_is_of_a_known_feature():
    assert {need.feature for need in EVERY_NEED} <= {CORE, needs.REFUSED, *FEATURES}


def names_in(scope):
    for name, definitions in scope.items():
        for each in definitions:
            if not isinstance(each, symbols.Imported):
                yield name
            if isinstance(each, symbols.Class):
                yield from names_in(each.members)


@functools.cache
def our_names():
    scopes = (symbols.scope_of(file.read_bytes()) for file in usage.OVERLAY.rglob("*.py"))
    return {name for scope in scopes for name in names_in(scope)}


def is_listed(use, listed):
    if use.module is None:
        return any(use.name in (*need.names, need.owner) for need in listed)
    stem = use.module.removeprefix("sglang.").replace(".", "/")
    for need in listed:
        path = need.path.removesuffix(".py").removesuffix("/__init__")
        if path == f"{stem}/{use.name}" or (path == stem and use.name in (*need.names, need.owner)):
            return True
    return False


def line_for(use):
    if use.module:
        stem = use.module.removeprefix("sglang.").replace(".", "/")
        return f"{stem}/{use.name}.py:" if (INSTALLED / stem).is_dir() else f"{stem}.py: {use.name}"
    source, owners = symbols.Symbols(Tree(INSTALLED).read), [(n.path, n.owner) for n in EVERY_NEED]
    homes = (
        f"{path} {owner}".strip() for path, owner in owners if source.find(path, owner, use.name)
    )
    return f"{next(homes, 'FILE Class')}: {use.name}"


def always_imported(adapter):
    """The files that any server with our flags imports."""
    found, entries = set(), ["hooks", "releases.startup"]
    entries += [f"releases.{adapter}.{name}" for name in ("launch", "wiring", "rehearsal")]
    while entries:
        file = usage.OVERLAY / f"{entries.pop().replace('.', '/')}.py"
        if file.exists() and file not in found:
            found.add(file)
            for node in ast.parse(file.read_bytes()).body:
                if isinstance(node, ast.ImportFrom) and node.module.startswith("specdial."):
                    module = node.module.removeprefix("specdial.")
                    entries += [module, *(f"{module}.{each.name}" for each in node.names)]
    return found


@pytest.mark.once
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_every_name_that_the_overlay_uses_is_a_need(adapter):
    missing, always = {}, always_imported(adapter)
    core = [need for need in needs_of(adapter) if need.feature == CORE]
    for file in usage.files_for(adapter):
        # Shared code may use a name that only the other adapter's releases have.
        own = adapter in file.parts
        for use in usage.scan(file):
            is_core = use.at_import and file in always
            if use.name in UNDECLARED or use.name.startswith("specdial"):
                continue
            if not use.is_sglangs and use.name in our_names():
                continue
            if not is_listed(use, core if is_core else needs_of(adapter) if own else EVERY_NEED):
                place = f"{adapter if own else 'common'}.txt, under [{CORE if is_core else '...'}]"
                missing[f"{line_for(use)}    # in {place}"] = f"{file.name}:{use.line}"
    lines = "\n".join(f"{line}, for {where}" for line, where in missing.items())
    assert not missing, f"Add these lines in patches/needs/:\n{lines}"


@pytest.mark.once
def test_every_need_is_still_used():
    files = {file for adapter in ADAPTERS for file in usage.files_for(adapter)}
    words = set(re.findall(r"\w+", "".join(file.read_text() for file in files)))
    # The overlay puts the names that have these endings together at run time.
    built = ("CudaGraphRunner", *(f"_from_{each}" for each in ("disk", "distributed", "ipc")))
    names = {name for need in EVERY_NEED for name in need.names if not name.endswith(built)}
    assert not names - words, f"Delete these in patches/needs/: {sorted(names - words)}"


@pytest.mark.once
def test_every_refused_setting_is_listed_as_one():
    source = usage.OVERLAY / "releases" / "common" / "refusals.py"
    nodes = (node for node in ast.parse(source.read_bytes()).body if isinstance(node, ast.Assign))
    tuples = [node.value for node in nodes if node.targets[0].id.startswith("UNSUPPORTED")]
    refused = {name for value in tuples for name in ast.literal_eval(value)}
    listed = {need.names[0] for need in EVERY_NEED if need.feature == needs.REFUSED}
    assert len(refused) > 5
    assert refused - listed == set(), "Add these under [refused] in patches/needs/common.txt."


@pytest.mark.once
def test_each_way_of_using_a_name_is_seen(tmp_path):
    (tmp_path / "adapter.py").write_text(
        "import torch\n"
        "from sglang.srt.managers import scheduler\n"
        "def attach(self, worker, thing):\n"
        "    from sglang.srt.late import imported\n"
        "    wrap(thing, 'wrapped', self.ours)\n"
        "    replace(scheduler, replaced=torch.cuda.theirs)\n"
        "    with swapped(thing, SWAPPED=thing.unknown), swapped(torch, mm=1):\n"
        "        self.runner.written = worker.read\n"
    )
    uses = {use.name: use for use in usage.scan(tmp_path / "adapter.py")}
    sure = {name for name, use in uses.items() if use.is_sglangs}
    assert sure == {"scheduler", "imported", "wrapped", "replaced"}
    assert uses.keys() - sure == {"SWAPPED", "written", "read"}
    assert [name for name, use in uses.items() if use.at_import] == ["scheduler"]
    assert line_for(uses["imported"]) == "srt/late.py: imported"
    assert line_for(usage.Use("run_batch", 1)) == "srt/managers/scheduler.py Scheduler: run_batch"
