"""The shipped dashboard and alert rules, and a real Prometheus on loopback to try them in."""

import contextlib
import json
import re
import subprocess
import time
import urllib.parse
from pathlib import Path

import pytest
import yaml

from specdial.operating.client import Client, RequestError
from specdial.tools.server import free_port
from support import REPO

RULES_FILE = REPO / "monitoring/alerts.yml"
DASHBOARD = json.loads((REPO / "monitoring/dashboard.json").read_text())
PANELS = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
(_GROUP,) = yaml.safe_load(RULES_FILE.read_text())["groups"]
ALERTS = {rule["alert"]: rule["expr"] for rule in _GROUP["rules"]}


def selectors():
    """Each metric that they name, with the labels that it must equal."""
    variables = [variable["query"] for variable in DASHBOARD["templating"]["list"]]
    text = "\n".join([*PANELS, *ALERTS.values(), *variables])
    return {
        (name, frozenset(re.findall(r'(\w+)="(\w+)"', labels)))
        for name, labels in re.findall(r"(sglang:\w+)(?:\{(.*?)\})?", text)
    }


def as_grafana_sends(query, model):
    query = re.sub(r"\$__(rate_interval|range)", "10m", query)
    return query.replace("$instance", ".*").replace("$model", model)


def program(name, required=True):
    found = subprocess.run([REPO / "scripts/prometheus", name], capture_output=True, text=True)
    if found.returncode and not required:
        pytest.skip(found.stderr.splitlines()[-1])  # every run's summary lists it
    assert found.returncode == 0, found.stderr
    return Path(found.stdout.strip())


def eventually(read, what):
    """The limit only ends a test that has failed."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, RequestError):
            if value := read():
                return value
        time.sleep(0.2)
    raise AssertionError(f"Waited in vain for {what}")


class Prometheus(Client):
    def query(self, expression):
        """The values, by their labels."""
        found = self.call("/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        return [(each["metric"], float(each["value"][1])) for each in found["data"]["result"]]

    def rules(self):
        return [r for group in self.call("/api/v1/rules")["data"]["groups"] for r in group["rules"]]


@contextlib.contextmanager
def scraping(url, folder):
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "rule_files": [str(RULES_FILE)],
        "scrape_configs": [
            {"job_name": "sglang", "static_configs": [{"targets": [url.removeprefix("http://")]}]}
        ],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    command = [program("prometheus"), f"--config.file={folder}/prometheus.yml"]
    command += [f"--storage.tsdb.path={folder}/data", f"--web.listen-address={address}"]
    with subprocess.Popen(command) as process:
        try:
            yield Prometheus(f"http://{address}")
        finally:
            process.kill()
