import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from llmgate.testing import Refusal, SimulatedServer, rig

AUTH = {"use": "auth", "keys": [{"name": 'we"b\n', "key": "the-key", "admin": True}, {"name": "other", "key": "o"}]}
FORGED = "x\n2026 req_0 200 ok\u2028\x1b[2J"


async def logged(caplog, **options):
    caplog.set_level("INFO", "llmgate.calls")
    async with rig(plugins=[AUTH, {"use": "log", **options}]) as test:
        for model in ("sim", FORGED):
            await test.chat("the-prompt", model=model, headers={"x-api-key": "the-key"})
        await test.chat()
    lines = [
        line for record in caplog.records if record.name == "llmgate.calls" for line in record.getMessage().splitlines()
    ]
    assert not any(private in line for line in lines for private in ("the-key", "the-prompt", "\x1b"))
    return lines, test.records


async def test_each_call_is_one_line_of_text(caplog):
    lines, records = await logged(caplog)
    assert [line.split()[1:3] for line in lines] == [[record.id, str(record.status)] for record in records]
    assert r'caller="we\"b\n" model=sim backend=a tokens=2+9 cached=0' in lines[0]


@pytest.mark.parametrize(("options", "entries"), [({}, 3), ({"batch_seconds": 60}, 1)])
async def test_a_hosts_handler_gets_one_record_for_each_call_unless_it_asks_for_batches(caplog, options, entries):
    await logged(caplog, **options)
    assert len([entry for entry in caplog.records if entry.name == "llmgate.calls"]) == entries


async def test_each_call_is_one_line_of_json(caplog):
    lines, _ = await logged(caplog, format="json", batch_seconds=0)
    first, second, third = map(json.loads, lines)
    assert (first["attempts"][0]["reason"], first["usage"]["completion_tokens"]) == ("ranked first", 9)
    assert (second["requested_model"], third["status"]) == (FORGED, 401)


async def test_prometheus_reads_the_metrics_and_clients_cannot_add_labels():
    async with rig(SimulatedServer(), SimulatedServer(), plugins=[AUTH, "vote"]) as test:
        test.client.headers["x-api-key"] = "the-key"
        test.servers[0].script(Refusal(500))
        await test.chat()
        await test.chat(redundancy=3)
        for number in range(5):
            await test.chat(model=f"made-up-{number}")
        assert (await test.client.get("/metrics", headers={"x-api-key": "o"})).status_code == 403
        text = (await test.client.get("/metrics")).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def total(name, **labels):
        return sum(s.value for s in samples if s.name == f"llmgate_{name}" and labels.items() <= s.labels.items())

    assert "made-up" not in text
    assert (total("calls_total", caller='we"b\n', status="200"), total("calls_total", model="other")) == (2, 5)
    assert (total("retries_total", backend="a", failure="server"), total("votes_total", result="agreed")) == (1, 1)
    assert total("completion_tokens_total") == sum(record.usage.completion_tokens for record in test.records)
    assert total("first_token_seconds_count") == total("queue_wait_seconds_bucket", le="+Inf") == 2
    assert (total("slots"), total("slots_in_use"), total("backend_state", state="ready")) == (8, 0, 2)
