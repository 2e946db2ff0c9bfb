import csv
import io
import json
import tracemalloc
from datetime import UTC, datetime

import pytest
from llmgate_ledger import formats, money, reports
from llmgate_ledger.entries import AttemptCost, Entry
from llmgate_ledger.pricing import Policy

from llmgate import cli
from llmgate.testing import SimulatedServer


def entry(name, caller, day, model="sim"):
    work = AttemptCost("gpu", model, "ok", [("gpu", "lab", 1)], 10, 4, 2, False, money.ONE // 10)
    noon = datetime(2026, 3, day, 12, tzinfo=UTC).timestamp()
    return Entry(str(name), caller, Policy(), noon, "/v1/chat/completions", model, "ok", [work])


@pytest.fixture
def march(database):
    with database.store() as store:
        store.append([entry(1, "ann", 1), entry(2, "ann", 2), entry(3, "ann", 2), entry(4, "bob", 3, "模型")])
    return database


@pytest.fixture
def run(database, capsys):
    def run(*arguments):
        status = cli.main(["ledger", *arguments, "--config", str(database.config())])
        return status, "".join(capsys.readouterr())

    return run


async def test_usage_is_grouped_and_filtered_and_callers_see_only_their_own(march):
    async with march.gateway() as test:
        assert (await test.get("/v1/usage", "bob"))["data"] == [
            {"caller": "bob", "model": "模型", "backend": "gpu", "day": "2026-03-03", "calls": 1}
            | {"input_tokens": 10, "cached_tokens": 4, "output_tokens": 2, "cost": "0.10"}
        ]
        assert await test.usage("caller", "calls", "cost") == [("ann", 3, "0.30"), ("bob", 1, "0.10")]
        assert await test.usage("backend", "calls", key="ann") == [("gpu", 3)]
        assert await test.usage("day", "calls", since="2026-03-02", until="2026-03-02") == [("2026-03-02", 2)]
        assert await test.usage("call", model="模型", owner="lab") == [("4",)]
        assert await test.usage("call", caller="' OR 1=1 --\0") == []
        assert (await test.ask("GET", "/v1/usage?by=owner")).status_code == 403


async def test_a_bad_query_names_its_parameter(sqlite):
    async with sqlite.gateway() as test:
        for query in ("by=price", "since=March", "until=2026-02-30", "format=xls", "sinse=2026-01-01"):
            reply = await test.ask("GET", f"/v1/usage?{query}")
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, query.partition("=")[0])


async def test_names_that_callers_chose_stay_text_in_every_format(database):
    names = ['=cmd|"/c calc"!A1', "+1", "-1", "@SUM(A1)", " =1", "007", "TRUE", "a;=1", 'a,"b', "\x1b[2J\0\r\n\ud800"]
    async with database.gateway(SimulatedServer()) as test:
        for name in names:
            assert (await test.client.post("/v1/completions", content=json.dumps({"model": name}))).status_code == 404
        stored = [model for (model,) in await test.usage("model")]
        assert len(stored) == len(names) and set(names[:-1]) < set(stored)
        sheet, table = [await test.ask("GET", f"/v1/usage?by=model&format={form}") for form in ("csv", "table")]
    assert sheet.headers["content-type"] == "text/csv; charset=utf-8"
    cells = {row["model"] for row in csv.DictReader(io.StringIO(sheet.text))}
    assert {f"'{name}" for name in names[:7]} | {"'a;'=1", 'a,"b'} < cells
    assert len(table.text.splitlines()) == len(names) + 2 and "\x1b" not in table.text


def test_the_command_posts_the_spool_and_prints_each_format(march, run):
    assert run("usage", "--by", "caller,model") == (
        0,
        "caller  model  calls  input_tokens  cached_tokens  output_tokens  cost\n"
        "ann     sim        3            30             12              6  0.30\n"
        "bob     模型       1            10              4              2  0.10\n"
        "Amounts are in USD.\n",
    )
    assert run("usage", "--by", "day", "--caller", "bob", "--format", "csv")[1].split() == [
        "day,calls,input_tokens,cached_tokens,output_tokens,cost,currency",
        "2026-03-03,1,10,4,2,0.10,USD",
    ]
    assert json.loads(run("balances", "--format", "json")[1])["data"][0] == (
        {"caller": "ann", "balance": "-0.30", "spent": "0.30", "reserved": "0.00", "waived": "0.00"}
    )
    assert run("usage", "--since", "soon") == (2, "llmgate: `since` must be a day, such as 2026-01-31.\n")


def test_the_command_credits_once_and_refuses_mistakes(database, run):
    status, said = run("credit", "ann", "12.5")
    assert status == 0 and "of 12.50 USD for ann is confirmed" in said
    assert run("confirm", said.split()[1]) == (0, said)
    mistakes = [("credit", "anne", "1"), ("credit", "ann", "0"), ("confirm", "TU1"), ("cancel", said.split()[1])]
    assert [run(*mistake)[0] for mistake in mistakes] == [2] * 4
    assert run("credit", "anne", "1", "--any-name")[0] == 0
    assert database.sql("SELECT balance FROM ledger_accounts ORDER BY caller") == [(12_500_000_000,), (money.ONE,)]
    assert run("pending")[1].splitlines() == ["reference  caller  opened  amount", "Amounts are in USD."]


def test_verify_finds_a_total_that_was_tampered_with(march, run):
    assert run("verify") == (0, "Every total equals the sum of its entries.\n")
    march.sql("UPDATE ledger_accounts SET balance = balance + 1 WHERE caller = 'bob'")
    assert run("verify") == (1, "bob: the balance differs from the entries by 0.000000001\n")


@pytest.mark.slow
def test_a_reports_memory_does_not_grow_with_its_rows(database):
    def peak(form):
        with store.database.reading() as connection, open(database.folder / "report", "w") as file:
            tracemalloc.start()
            try:
                form.write(reports.usage(connection, reports.ReportQuery.parse({"by": "call"})), "USD", file)
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    peaks = []
    with database.store() as store:
        for numbers in (range(6000), range(6000, 24_000)):
            store.append([entry(f"{number:0200}", "ann", 1) for number in numbers])
            store.post()
            peaks.append([peak(form) for form in formats.FORMATS.values()])
    assert (database.folder / "report").stat().st_size > 5_000_000
    for few, many in zip(*peaks, strict=True):
        assert many < few + 1_000_000
