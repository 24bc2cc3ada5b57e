import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from support import sharing

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# The fork server is a new interpreter, which has to find tests/support and this checkout too.
TESTS = Path(__file__).parent
os.environ["PYTHONPATH"] = os.pathsep.join([str(TESTS), str(TESTS.parent / "overlay")])
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(100_000)  # or the imports of transformers and SGLang spend seconds collecting
pytest.register_assert_rewrite("support.runs", "support.sessions", "support.wide_soak")

FOLDER_MARKS = {"server": "server", "unit": "once"}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the wider matrix")
    parser.addoption("--share", type=Path, help="the folder with the plan of scripts/test")


def pytest_configure(config):
    if folder := config.getoption("--share"):
        config.pluginmanager.register(sharing.Sharing(config, folder), "sharing")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if mark := FOLDER_MARKS.get(item.path.parent.name):
            item.add_marker(mark)
    plan = config.pluginmanager.get_plugin("sharing")
    if plan and plan.row and config.args_source == config.ArgsSource.TESTPATHS:
        sharing.refuse_stale_entries(items, plan.row)

    def is_wanted(item):
        if plan and plan.row:
            return sharing.is_listed(item, plan.row)
        return config.getoption("--full") or not item.get_closest_marker("full")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
