"""Reads /metrics, directly or through a real Prometheus."""

import contextlib
import math
import re
import shutil

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.processes import ROOT, Process, free_port, running

DOCS = ROOT / "docs"
needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="needs prometheus and promtool on PATH: apt-get install prometheus",
)


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def of(self, name, **labels):
        return [s for s in self.samples if s.name == f"llmgate_{name}" and labels.items() <= s.labels.items()]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.of(name, **labels))

    def by(self, label, name, **labels):
        values = {sample.labels[label] for sample in self.of(name, **labels)}
        return {value: self.total(name, **labels, **{label: value}) for value in values}


async def scrape(client, path="/metrics", **headers):
    return Scrape((await client.get(path, headers=headers)).raise_for_status().text)


def in_process(gateway):
    return httpx.AsyncClient(transport=httpx.ASGITransport(gateway), base_url="http://127.0.0.1")


def fenced(page, language):
    return re.findall(rf"(?ms)^```{language}\b.*?\n(.*?)^```", (DOCS / page).read_text())


@contextlib.contextmanager
def prometheus(folder):
    """Runs on the folder's `prometheus.yml` and `data`."""
    port = free_port()
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    with running(Process(["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"], port)) as process:
        process.wait_for("/-/ready")
        yield process


async def query(client, expression, **more):
    """The labels and the value of each result that is a number."""
    answer = (await client.post("/api/v1/query", data={"query": expression, **more})).json()
    assert answer["status"] == "success", (expression, answer)
    results = [(result["metric"], float(result["value"][1])) for result in answer["data"]["result"]]
    return [(labels, value) for labels, value in results if math.isfinite(value)]
