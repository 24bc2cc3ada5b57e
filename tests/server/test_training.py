"""scripts/train-draft, on the tiny target."""

import sys

import pytest

from specdial.errors import SpecdialError
from specdial_dev.training.__main__ import main
from support import fleet
from support.runs import ALWAYS, Request, prompts, run

pytestmark = [pytest.mark.once, pytest.mark.full]


def test_a_trained_draft_is_served_and_accepted(tiny, tmp_path, monkeypatch, capsys):
    def train(*more):
        monkeypatch.setattr(sys, "argv", ["train-draft", *map(str, [*arguments, *more])])
        main()
        return capsys.readouterr().out

    texts = (tiny.tokenizer.decode(prompt).replace("\n", "") for prompt in prompts(64, longest=9))
    (tmp_path / "prompts.txt").write_text("\n".join(f"Say {text}" for text in texts))
    arguments = [tmp_path / "prompts.txt", "--target", tiny.target, "--answer-tokens", 24]
    arguments += ["--out", tmp_path / "draft", "--work", tmp_path / "work"]
    assert "first-step agreement" in train()
    assert "first-step agreement" not in train()  # it continues, and has nothing left to do
    with pytest.raises(SpecdialError, match="other prompts or settings"):
        train("--epochs", 1)

    requests = [Request(tiny.tokenizer.encode("user: Say more\nassistant:"), 24)]
    with fleet.Models(tiny.target, tmp_path / "draft").start("chain") as server:
        result = run(server, requests, ALWAYS)
    assert result.tokens == tiny.greedy(requests)
    assert result.accepted >= 4  # by chance, one guess in a hundred is right
