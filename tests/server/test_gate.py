"""Servers on an SGLang that lacks some features, or that specdial does not know."""

import os

import pytest

from specdial.cli import main
from specdial.errors import SpecdialError
from specdial.operating.client import greedy
from specdial.patching import fit
from specdial.patching.series import shipped
from specdial.tools.server import CPU_ENVIRONMENT, CPU_FLAGS, Server
from support import HAS_V1, RELEASE, conditions, fleet, replies, since, trees
from support.runs import assert_switched_cleanly, prompts, wave

WAVE = wave(prompts(5), long=30)
LACKS = "specdial does not support {} on this SGLang (a.py is gone)"
# Another release's patches fit these.
HAVE_A_NEIGHBOUR = ("0.5.12", "0.5.12.post1", "0.5.22")


def test_a_missing_feature_is_refused_by_name_or_takes_the_slower_path(tiny):
    with tiny.start("overlap", condition="lacking_features") as server:
        status = server.status()
        assert status["draft_upkeep"] == "extend"
        fill = f"skipping {'the' if HAS_V1 else 'a sparse'} draft while off"
        assert status["draft_upkeep_reason"] == LACKS.format(fill)
        assert status["off_step"] == ("decode" if HAS_V1 else "verify")
        assert_switched_cleanly(server, WAVE, tiny.greedy(WAVE))
        admin = {"Authorization": f"Bearer {server.key}"}
        for label, path, body in [
            ("weight updates", "/update_weights_from_disk", {"model_path": str(tiny.target)}),
            ("sessions", "/open_session", {"capacity_of_str_len": 100}),
            ("Ollama's routes", "/api/generate", {"model": "tiny", "prompt": "a"}),
        ]:
            code, reply = replies.fetch(server, path, body, admin)
            assert code == 400 and LACKS.format(label) in str(reply).replace("\\'", "'")
        assert server.generate(prompts(1), greedy(2))


def test_a_launch_names_every_missing_feature_that_it_uses(tiny):
    flags = ["--tool-call-parser", "llama3"]
    refused = tiny.doctor("ngram", *flags, prepare=conditions.lacking_features)["refused"]
    labels = ["n-gram", "tool and reasoning parsers"]
    assert [reason.partition(". Do")[0] for reason in refused] == list(map(LACKS.format, labels))


def serve(tiny, tree, worker):
    """As an operator would, since the other servers are forked from the installed SGLang."""
    flags, variables = tiny.flags(worker)
    path = os.pathsep.join([str(tree.parent), os.environ["PYTHONPATH"]])
    return Server([*flags, *CPU_FLAGS], {**CPU_ENVIRONMENT, **variables, "PYTHONPATH": path})


def assert_eagle_switches(tiny, tree):
    with serve(tiny, tree, "overlap") as server:
        server.wait()
        fleet.assert_self_check_passed(server.log)
        texts = prompts(3)
        replies = [*server.generate(texts, greedy(8)), *server.generate(texts[:1], greedy(30))]
        status = server.status()
    for prompt, reply in zip([*texts, texts[0]], replies, strict=True):
        tiny.assert_greedy(prompt, reply["output_ids"])
    assert (status["self_check"], status["off_step"]) == ("passed", "decode")
    assert status["plain_steps"] >= 7 and status["speculative_steps"] > 0
    return status


@pytest.mark.full
@pytest.mark.skipif(not since("1.0.1"), reason="it does not switch DFlash")
def test_without_a_need_of_dflashs_eagle_still_serves(tiny, tmp_path, capsys):
    tree = trees.pristine(tmp_path, whole=True)
    trees.nightly(tree)
    trees.rename(tree, "_append_target_hidden_decode")
    assert main(["apply-patches", "--allow-untested", "--source", str(tree)]) == 0
    (lacks,) = (line for line in capsys.readouterr().out.splitlines() if "Lacks: " in line)
    assert "DFlash (" in lacks and "_append_target_hidden_decode is gone" in lacks
    assert_eagle_switches(tiny, tree)
    with serve(tiny, tree, "dflash") as server:
        with pytest.raises(SpecdialError, match="stopped while starting"):
            server.wait()
        assert "specdial does not support DFlash on this SGLang" in server.log
        assert "Load weight" not in server.log


@pytest.mark.full
@pytest.mark.skipif(RELEASE not in HAVE_A_NEIGHBOUR, reason="no other release's patches fit it")
def test_a_release_that_is_taken_for_unknown_serves(tiny, tmp_path, monkeypatch, capsys):
    tree = trees.pristine(tmp_path, whole=True)
    monkeypatch.setattr(fit, "shipped", lambda: [s for s in shipped() if s.release != RELEASE])
    assert main(["apply-patches", "--source", str(tree)]) == 1
    assert main(["apply-patches", "--allow-untested", "--source", str(tree)]) == 0
    assert "Has: EAGLE, MTP and draft models; EAGLE-3; n-gram" in capsys.readouterr().out
    assert assert_eagle_switches(tiny, tree)["release"] != RELEASE
