"""The manual's links lead somewhere, and its messages, names and figures are the program's."""

import ast
import functools
import json
import re
import shlex

import pytest
import yaml

from specdial import cli
from specdial.runtime.reports import metrics
from specdial.tools.simulation.command import PROFILES
from support import REPO, manual

BENCHMARKS = "docs/benchmarks.md"
RESULTS = REPO / "bench/results"
SERVERS = ("1.0.1", "0.5.9 v2", "0.5.9 v1")  # The stored results were measured on these.


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in manual.anchors(target))


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: str(page.relative_to(REPO)))
def test_each_link_and_anchor_resolves(page):
    ours = [link for link in manual.links(page) if not link.startswith("https://")]
    assert not [link for link in ours if not resolves(page, link)]


def test_the_readme_leads_to_every_page():
    assert {f"docs/{page.name}" for page in REPO.glob("docs/*.md")} <= {*manual.links("README.md")}


@functools.cache
def sources():
    return [path.read_text() for path in REPO.glob("overlay/**/*.py")]


def test_each_page_that_the_code_names_exists():
    named = {page for source in sources() for page in re.findall(r"docs/[\w-]+\.md", source)}
    assert named and not [page for page in named if not (REPO / page).exists()]


@pytest.mark.parametrize("page", ["docs/design.md", "docs/contributing.md"])
def test_each_file_that_a_page_names_exists(page):
    paths = re.findall(r"`(\w[\w./]*/(?:\w+\.\w+)?)`", (REPO / page).read_text())
    roots = (REPO, REPO / "overlay/specdial")
    assert paths
    assert not [path for path in paths if not any((root / path).exists() for root in roots)]


def test_each_method_that_the_design_page_names_exists():
    nodes = (node for source in sources() for node in ast.parse(source).body)
    classes = (node for node in nodes if isinstance(node, ast.ClassDef))
    defined = {f"{kind.name}.{getattr(each, 'name', '')}" for kind in classes for each in kind.body}
    named = set(re.findall(r"`([A-Z]\w+\.\w+)`", (REPO / "docs/design.md").read_text()))
    assert "StepLoop._decide" in named and named <= defined


def test_each_message_of_the_troubleshooting_page_is_in_the_source():
    """The parser joins a message that is written over several lines."""
    nodes = (node for source in sources() for node in ast.walk(ast.parse(source)))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    messages = manual.names("docs/troubleshooting.md", "Message")
    assert not [message for message in messages if message not in texts]


def test_the_readmes_launch_has_the_key_that_its_set_needs():
    script = next(token.content for token in manual.tokens("README.md") if token.type == "fence")
    words = shlex.split(script)
    assert "export SPECDIAL_ADMIN_API_KEY=" in script
    assert words[words.index("--admin-api-key") + 1] == "$SPECDIAL_ADMIN_API_KEY"
    assert "--speculative-algorithm" not in words
    draft = re.search(r"draft-model-path ([\w./-]+)", (REPO / "README.md").read_text())
    assert (REPO / draft[1]).is_dir()


def test_the_tables_of_metrics_and_alerts_are_whole():
    page = "docs/operating.md"
    assert manual.names(page, "Metric") == {*metrics.COUNTERS, *metrics.GAUGES}
    groups = yaml.safe_load((REPO / "monitoring/alerts.yml").read_text())["groups"]
    alerts = {rule["alert"] for group in groups for rule in group["rules"]}
    assert manual.names(page, "Alert") == alerts


def measured(server, row):
    """The ratio of a stored result that a row of the manual names."""
    result = json.loads((RESULTS / f"{server}-{row['Run'].strip('`')}.json").read_text())
    variant, over = row["Ratio"].split(" over ")
    load, _, part = row["Requests"].replace("Changing", "32, trace").partition(", ")
    place = (part or "sweep", int(load), variant)
    for each in result["summary"]["ratios"]:
        if (each["part"], each["load"], each["variant"]) == place and over in each.values():
            return "{:.3f} ({:.2f} to {:.2f})".format(each["ratio"], *each["interval"])
    return None


def test_each_ratio_is_that_of_a_stored_result():
    for row in manual.rows(BENCHMARKS, "Run", "Ratio"):
        for column in SERVERS:
            server = column.replace(" ", "-")
            assert not row[column] or row[column] == measured(server, row), (column, row)


@pytest.mark.full
@pytest.mark.parametrize("profile", [*PROFILES, "--bench"])
def test_the_simulated_table_is_what_simulate_prints(profile, capsys):
    options = ["--profile", profile] if profile in PROFILES else [profile, RESULTS / "1.0.1.json"]
    assert cli.main(["simulate", *map(str, options)]) == 0
    printed = capsys.readouterr().out
    loads = [re.findall(r" (\d\.\d{3})", line) for line in printed.splitlines()[2:6]]
    auto, *others = zip(*loads, strict=True)
    recovery = re.search(r"drop +(\d+), after its return +(\d+)", printed)
    expected = [f"`{profile}`", *auto, *map(min, others), ", ".join(recovery.groups())]
    assert expected in [list(row.values()) for row in manual.rows(BENCHMARKS, "Profile")]


def test_the_table_of_lookup_has_the_stored_results():
    page = (REPO / "docs/benchmarks.md").read_text()
    for row in json.loads((REPO / "bench/lookup.json").read_text())["rows"]:
        rounds = row["rounds"]
        rates = {
            name: sum(each[name][0] for each in rounds) / sum(each[name][1] for each in rounds)
            for name in rounds[0]
        }
        cells = [f"`{row['text']}`", row["load"]]
        for column in ("auto", "no-draft", "adaptive", "eagle", "ngram"):
            tried = [rate for name, rate in rates.items() if name.startswith(column)]
            cells.append(f"{max(tried) / rates['plain']:.2f}" if tried else "")
        assert f"| {' | '.join(cells)} |" in page
