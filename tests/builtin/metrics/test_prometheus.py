"""The dashboard, the alert rules and the docs' queries, under a real Prometheus."""

import asyncio
import contextlib
import json
import re
import shutil
import subprocess

import yaml

from llmgate.builtin.metrics.families import COUNTERS, FAMILIES
from llmgate.testing import Answer, Hardware, Refusal, SimulatedServer, chat_body, loopback_client, serve
from tests.builtin.metrics.scraping import DOCS, fenced, needs_prometheus, prometheus, query
from tests.support import LLMGATE, serving

ALERTS = DOCS / "monitoring/alerts.yml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
PLUGIN = """
import llmgate
class Priced:
    shares_state = True
    @llmgate.hookimpl
    def rewrite(self, call):
        call.record.notes["cost"] = {"amount": "0.01", "currency": "USD"}
        return call
"""
CONFIGURATION = """
backends = [
    {{ url = "{}", name = "llama" }},
    {{ url = "{}", name = "ollama" }},
    {{ url = "{}", name = "vllm" }},
    {{ url = "{}", name = "hosted", calls_per_minute = 1 }},
]
plugins = [
    "own:Priced",
    {{ use = "log", enabled = false }},
    {{ use = "auth", keys = [{{ name = "w", key = "w", team = "t" }}, {{ name = "v", key = "v", role = "viewer" }}] }},
]
teams = {{ t = {{}} }}
limits = {{ wait_seconds = 0.3 }}
"""


def shipped_queries():
    dashboard = json.loads((DOCS / "monitoring/dashboard.json").read_text())
    found = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        found.append(f"count by ({label}) ({series}) unless count({series})")  # Empty if it lacks the label.
    for name, value in {"$job": "llmgate", "$model": ".*", "$__rate_interval": "1m"}.items():
        found = [expression.replace(name, value) for expression in found]
    found += [re.sub(r"(==|>) [\d.]+$", "", rule["expr"]) for rule in RULES.values()]
    return found + [text for page in DOCS.glob("*.md") for text in fenced(page, "promql")]


async def send_traffic(url, stop):
    """Each call has its own connection, so that both workers get some."""
    headers = {"x-api-key": "w", "connection": "close"}
    async with loopback_client(url) as client:
        sent = 0
        while not stop.is_set():
            bodies = [chat_body(model=model, stream=True) for model in ["sim"] * 4 + ["tiny", "fast", "paid", "paid"]]
            await asyncio.gather(*(client.post("/v1/chat/completions", json=body, headers=headers) for body in bodies))
            await client.post("/v1/chat/completions", json=chat_body("Fail", model="fast"), headers=headers)
            sent += len(bodies) + 1
        return sent


@needs_prometheus
async def test_every_query_has_data_and_no_counter_falls_with_two_workers(tmp_path):
    def answer(body):
        return Refusal(500) if body["messages"][0]["content"] == "Fail" else "Quite fine."

    servers = [
        SimulatedServer(slots=1, answer=Answer(delay=0.2)),
        SimulatedServer(["tiny"], kind="ollama", max_models=1),
        SimulatedServer(["fast"], kind="vllm", hardware=Hardware(), answer=answer),
        SimulatedServer(["paid"], kind="openai"),
    ]
    async with contextlib.AsyncExitStack() as stack:
        urls = [(await stack.enter_async_context(serve(server))).url for server in servers]
        (tmp_path / "own.py").write_text(PLUGIN)
        (tmp_path / "llmgate.toml").write_text(CONFIGURATION.format(*urls))
        gateway = await stack.enter_async_context(serving(*LLMGATE, "serve", "--workers", "2", cwd=tmp_path))
        (written,) = fenced("metrics.md", "yaml")
        written = written.replace("127.0.0.1:4000", gateway.url.removeprefix("http://"))
        (tmp_path / "prometheus.yml").write_text(written.replace("15s", "1s"))
        (tmp_path / "llmgate.key").write_text("v\n")
        shutil.copy(ALERTS, tmp_path)
        client = await stack.enter_async_context(loopback_client(stack.enter_context(prometheus(tmp_path)).url))

        traffic = asyncio.create_task(send_traffic(gateway.url, stop := asyncio.Event()))
        empty = [*shipped_queries(), "llmgate_workers == 2"]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(60):
                while empty := [expression for expression in empty if not await query(client, expression)]:
                    await asyncio.sleep(0.5)
        stop.set()
        sent = await traffic
        assert empty == []

        async with asyncio.timeout(30):
            while await query(client, "sum(llmgate_calls_total)") != [({}, sent)]:
                await asyncio.sleep(0.2)
        assert await query(client, "sum(resets(llmgate_calls_total[5m]))") == [({}, 0)]
        (group,) = (await client.get("/api/v1/rules")).json()["data"]["groups"]
        assert [rule["name"] for rule in group["rules"]] == list(RULES)


def outcomes(**rates):
    return {f'llmgate_outcomes_total{{model="m",outcome="{name}"}}': values for name, values in rates.items()}


def attempts(failure, failed):
    return {
        'llmgate_attempts_total{backend="b",outcome="ok"}': f"0+{100 - failed}x30",
        'llmgate_attempts_total{backend="b",outcome="failed"}': f"0+{failed}x30",
        f'llmgate_retries_total{{backend="b",failure="{failure}"}}': f"0+{failed}x30",
    }


def first_tokens(quick):
    counts = {"10.0": quick, "30.0": quick, "60.0": 100, "+Inf": 100}
    return {
        f'llmgate_backend_first_token_seconds_bucket{{backend="b",le="{le}"}}': f"0+{n}x30" for le, n in counts.items()
    }


def state(name, values):
    return {f'llmgate_backend_state{{backend="b",state="{name}"}}': values}


def queue(background, values):
    return {f'llmgate_model_queue_calls{{model="m",background="{background}"}}': values}


def in_vain(cause, values):
    return {f'llmgate_waits_in_vain_total{{model="m",cause="{cause}"}}': values}


# Each has a sample a minute. The first of each alert's cases must fire it and no other. The rest must never fire any.
CASES = {
    "LlmgateDown": [{'up{instance="i"}': "1 0x30"}, {'up{instance="i"}': "1x9 0 1x20"}],
    "LlmgateModelUnavailable": [
        {'llmgate_model_backends{model="m"}': "1 0x30"},
        {'llmgate_model_backends{model="m"}': "2 1x9 0 1x20"},
    ],
    "LlmgateCallsFailing": [
        outcomes(ok="0+90x30", failed="0+10x30"),
        outcomes(ok="0+99x30", failed="0+1x30"),
        outcomes(ok="0+1x30", refused="0+500x30", cancelled="0+50x30", postponed="0+50x30", failed="0x30"),
        outcomes(ok="0x30", failed="0x9 1x20"),
    ],
    "LlmgateBackendDown": [state("down", "0 1x30"), state("down", "0x9 1x2 0x20"), state("draining", "1x30")],
    "LlmgateBackendFailing": [attempts("server", 30), attempts("server", 10), attempts("rejected", 90)],
    "LlmgateBackendSlow": [first_tokens(90), first_tokens(99)],
    "LlmgateQueueNotEmptying": [queue("false", "3x30"), queue("false", "50x9 0 50x9 0 50x9"), queue("true", "900x30")],
    "LlmgateCallsTurnedAway": [
        in_vain("queue_timeout", "0+1x30"),
        in_vain("queue_full", "0x9 40x20"),
        in_vain("cancelled", "0+9x30"),
    ],
}


@needs_prometheus
def test_each_alert_fires_when_it_should_and_not_otherwise(tmp_path):
    assert CASES.keys() == RULES.keys()
    fired = 'max by (alertname) (max_over_time(ALERTS{alertstate="firing"}[1h]))'
    tests = [
        {
            "name": f"{alert} {number}",
            "interval": "1m",
            "input_series": [
                {"series": name.replace("{", '{job="llmgate",'), "values": values} for name, values in series.items()
            ],
            "promql_expr_test": [
                {
                    "expr": fired,
                    "eval_time": "30m",
                    "exp_samples": [] if number else [{"labels": f'{{alertname="{alert}"}}', "value": 1}],
                }
            ],
        }
        for alert, cases in CASES.items()
        for number, series in enumerate(cases)
    ]
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    done = subprocess.run(["promtool", "test", "rules", tmp_path / "tests.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_page_lists_every_metric_and_alert():
    rows = re.findall(r"(?m)^\| (`.*?) \|(.*?)\|", (DOCS / "metrics.md").read_text())
    listed = {name: labels.strip() for names, labels in rows for name in re.findall(r"`(\w+)`", names)}
    metrics = {name + "_total" * (name in COUNTERS): ", ".join(family.labels) for name, family in FAMILIES.items()}
    assert {name: labels for name, labels in listed.items() if name not in RULES} == metrics
    assert listed.keys() >= RULES.keys()
