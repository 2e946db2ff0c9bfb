import json

import pytest

from llmgate.testing import rig

AUTH = {"use": "auth", "keys": [{"name": 'we"b\n', "key": "the-key", "admin": True}]}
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
