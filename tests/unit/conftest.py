import contextlib
import threading
from types import SimpleNamespace

import pytest

from specdial import cli
from specdial.tools.gpucheck import tiny
from support.dialects import Checkpoint
from support.draft_commands import Commands
from support.replicas import Replica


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


@pytest.fixture
def replica(monkeypatch):
    for name in ("API", "ADMIN_API", "ROUTER"):
        monkeypatch.delenv(f"SPECDIAL_{name}_KEY", raising=False)
    with contextlib.ExitStack() as stack:

        def start(**options):
            server = stack.enter_context(Replica(**options))
            threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def command(capsys):
    def run(*arguments):
        return cli.main(list(map(str, arguments))), *capsys.readouterr()

    return run
