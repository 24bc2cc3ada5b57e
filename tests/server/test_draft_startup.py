"""The check of a draft at start-up, and doctor's forecast of it."""

import json
import shlex

import pytest

from specdial import cli
from specdial.errors import SpecdialError
from support import dialects, fleet, runs
from support.dialects import TAP_IDS, Checkpoint
from support.forked import ForkedServer, in_fork
from support.served_drafts import SKIP, convert, unless_it_crashes, verifies


def refusal(models, *more):
    flags, variables = models.flags("chain")
    with ForkedServer([*flags, *more], variables) as server, pytest.raises(SpecdialError) as error:
        server.wait(timeout=120)
    return str(error.value)


def test_start_up_stops_on_a_misread_draft_and_its_command_mends_it(tiny, tmp_path, monkeypatch):
    draft = Checkpoint(tiny.draft, tiny.target).drop("d2t").write(tmp_path / "it's a draft")
    log = refusal(fleet.Models(tiny.target, draft))
    assert "d2t-missing" in log
    assert SKIP in log
    (command,) = (line for line in log.splitlines() if "specdial draft convert" in line)
    monkeypatch.chdir(tmp_path)
    assert cli.main(shlex.split(command)[1:]) == 0
    assert cli.main(["draft", "check", "it's a draft-sglang", "--target", str(tiny.target)]) == 0


def test_a_suspicion_only_warns_and_a_useless_draft_is_reported_once(tiny, tmp_path):
    draft = Checkpoint(tiny.draft, tiny.target).set(eagle_config={TAP_IDS: [2, 4, 5]})
    draft.put({"lm_head.weight": draft.tensors["lm_head.weight"].roll(7, 0)})
    with fleet.Models(tiny.target, draft.write(tmp_path / "draft")).start(
        "chain", threshold=runs.ALWAYS
    ) as server:
        assert server.log.count("taps-convention: ") == 1
        assert "the accept length is" not in server.log
        verifies(server, runs.prompts(16), 50)
        assert server.log.count("the accept length is 1.0") == 1


def doctor(models, *more, threshold=2):
    flags, variables = models.flags("chain", threshold)
    return json.loads(in_fork(["doctor", "--json", "--device", "cpu", *flags, *more], variables)[1])


@pytest.mark.parametrize(
    ("flags", "refused"),
    [
        ([], "head-tied"),
        ([SKIP], None),
        (["--load-format", "dummy"], None),
        (["--speculative-algorithm", "NEXTN"], None),
        (["--speculative-algorithm", "EAGLE"], "Pass --speculative-algorithm EAGLE3"),
        (["--json-model-override-args", '{"tie_word_embeddings": false}'], None),
    ],
)
def test_doctor_foresees_the_start_up_check(tiny, tmp_path, flags, refused):
    draft = Checkpoint(tiny.draft, tiny.target).set(tie_word_embeddings=True)
    report = doctor(fleet.Models(tiny.target, draft.write(tmp_path / "draft")), *flags)
    assert [refused in reason for reason in report["refused"]] == [True] * bool(refused)


def test_without_our_flags_doctor_reports_the_fault_but_the_server_would_start(tiny, tmp_path):
    draft = Checkpoint(tiny.draft, tiny.target).drop("d2t").write(tmp_path / "draft")
    report = doctor(fleet.Models(tiny.target, draft), threshold=None)
    assert report["ok"]
    assert [finding["code"] for finding in report["draft_findings"]] == ["d2t-missing"]


def test_a_speculators_config_is_judged_before_sglang_trips_over_it(tiny, tmp_path):
    draft = dialects.speculators(Checkpoint(tiny.draft, tiny.target)).write(tmp_path / "draft")
    (reason,) = doctor(fleet.Models(tiny.target, draft))["refused"]
    assert "specdial draft convert" in reason


def test_the_target_is_refused_as_its_own_draft(tiny):
    (reason,) = doctor(fleet.Models(tiny.target, tiny.target))["refused"]
    assert "is not an EAGLE draft" in reason


@pytest.mark.full
def test_a_draft_of_another_dtype_fails_unless_one_is_given(tiny, tmp_path):
    draft = Checkpoint(tiny.draft, tiny.target).set(torch_dtype="float16").write(tmp_path / "draft")
    models = fleet.Models(tiny.target, draft, "--dtype", "auto")
    assert "dtype: " in refusal(models)

    def serve():
        with models.start("chain", SKIP) as server:
            return verifies(server, runs.prompts(1), 8)

    assert unless_it_crashes(serve) is None
    models.draft = convert(draft, tiny.target)
    with models.start("chain") as server:
        assert sum(verifies(server, runs.prompts(2), 30)) < 50
