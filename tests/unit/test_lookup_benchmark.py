"""The order in which bench/lookup.py warms its servers up and times them."""

import importlib.util
from pathlib import Path
from types import SimpleNamespace

import pytest

PATH = Path(__file__).parents[2] / "bench" / "lookup.py"


@pytest.mark.parametrize(
    ("device", "warmed"),
    [("cuda", ["plain", "auto", "ngram-4", "no-lookup"]), ("cpu", ["auto", "no-lookup"])],
)
def test_each_row_warms_its_servers_up_on_prompts_that_are_not_timed(tmp_path, device, warmed):
    spec = importlib.util.spec_from_file_location("lookup_benchmark", PATH)
    bench = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(bench)
    prompts = [["timed"]] * bench.REPORTED + [["warm-up"]]
    bench.read_prompts = lambda *_: dict.fromkeys(bench.TEXTS, prompts)
    bench.SERVERS = {name: [name] for name in bench.SERVERS}
    seen = {}

    def start(flags):
        def run(phases):
            seen.setdefault(flags[-1], []).append(phases[0][1][0][0])
            return 1, 1.0

        return SimpleNamespace(run=run, server=SimpleNamespace(wait=list, stop=list))

    args = SimpleNamespace(device=device, model=None, launcher=None, prompts=None, warm_up=1)
    args.servers, args.rows = ["plain", "auto"], ["edits:1:1:ngram-4", "edits:8:1:no-lookup"]
    args.out = tmp_path / "out.json"
    fleet = bench.Fleet(args, [])
    fleet._start = start
    bench.measure(fleet, args)
    rows = {"plain": 2, "auto": 2, "ngram-4": 1, "no-lookup": 1}
    assert seen == {
        name: (["warm-up"] * (name in warmed) + ["timed"]) * rows[name] for name in rows
    }
