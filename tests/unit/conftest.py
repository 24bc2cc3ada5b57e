from types import SimpleNamespace

import pytest

from specdial.tools.gpucheck import tiny
from support.dialects import Checkpoint
from support.draft_commands import Commands


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return SimpleNamespace(
        target=tiny.write_target(folder / "target", num_hidden_layers=12),
        draft=tiny.write_draft(folder / "draft", rope_theta=50000.0),
    )


@pytest.fixture
def draft(models):
    return Checkpoint(models.draft, models.target)


@pytest.fixture
def do(models, tmp_path, capsys):
    return Commands(models.target, tmp_path, capsys)
