import csv
import io
import json
import time
import tracemalloc
from datetime import UTC, datetime

import pytest
from llmgate_ledger import formats, money, reports
from llmgate_ledger.entries import AttemptCost, Entry, month_of
from llmgate_ledger.pricing import Policy

from llmgate.testing import SimulatedServer, chat_body


def entry(name, caller, day, model="sim"):
    work = AttemptCost("gpu", model, "ok", [("gpu", "lab", 1)], 10, 4, 2, False, money.ONE // 10)
    noon = datetime(2026, 3, day, 12, tzinfo=UTC).timestamp()
    return Entry(str(name), caller, Policy(), noon, "/v1/chat/completions", model, "ok", [work])


@pytest.fixture
def march(database):
    with database.store() as store:
        store.append([entry(1, "ann", 1), entry(2, "ann", 2), entry(3, "ann", 2), entry(4, "bob", 3, "模型")])
    return database


async def test_usage_is_grouped_and_filtered_and_callers_see_only_their_own(march):
    async with march.gateway() as test:
        assert (await test.get("/v1/usage", "bob"))["data"] == [
            {"caller": "bob", "model": "模型", "backend": "gpu", "day": "2026-03-03", "calls": 1}
            | {"input_tokens": 10, "cached_tokens": 4, "output_tokens": 2, "cost": "0.10", "unpriced_calls": 0}
        ]
        assert await test.usage("caller", "calls", "cost") == [("ann", 3, "0.30"), ("bob", 1, "0.10")]
        assert await test.usage("backend", "calls", key="ann") == [("gpu", 3)]
        assert await test.usage("day", "calls", since="2026-03-02", until="2026-03-02") == [("2026-03-02", 2)]
        assert await test.usage("call", model="模型", owner="lab") == [("4",)]
        assert await test.usage("call", caller="' OR 1=1 --\0") == []
        assert (await test.ask("GET", "/v1/usage?by=owner")).status_code == 403


async def test_a_bad_query_names_its_parameter(sqlite):
    async with sqlite.gateway() as test:
        many_tags = "by=" + ",".join(f"tag:{number}" for number in range(9))
        periods = "since=March", "until=2026-02-30", "month=2026-13", "month=2026-01&since=2026-01-02"
        for query in ("by=price", "by=tag:", "tag=x", many_tags, *periods, "format=xls", "sinse=2026-01-01"):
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
        "caller  model  calls  input_tokens  cached_tokens  output_tokens  cost  unpriced_calls\n"
        "ann     sim        3            30             12              6  0.30               0\n"
        "bob     模型       1            10              4              2  0.10               0\n"
        "Amounts are in USD.\n",
    )
    assert run("usage", "--by", "day", "--caller", "bob", "--format", "csv")[1].split() == [
        "day,calls,input_tokens,cached_tokens,output_tokens,cost,unpriced_calls,currency",
        "2026-03-03,1,10,4,2,0.10,0,USD",
    ]
    assert json.loads(run("balances", "--format", "json")[1])["data"][0] == (
        {"caller": "ann", "balance": "-0.30", "spent": "0.30", "reserved": "0.00", "waived": "0.00"}
        | {"team": None, "budget_left": None, "team_budget_left": None}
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


TAGGED = [
    {"name": "ann", "key": "ann", "team": "ml", "tags": {"project": "search", "site": "=x"}},
    {"name": "bob", "key": "bob", "team": "ml", "tags": {"project": "ads"}},
    {"name": "ops", "key": "ops", "admin": True},
    {"name": "prom", "key": "prom", "role": "viewer"},
]


async def test_usage_goes_by_team_user_tag_and_month(march, run):
    this_month = month_of(time.time())
    async with march.gateway(SimulatedServer(answer="one two"), keys=TAGGED) as test:
        await test.chat(user="eve")
        await test.chat(user="joe", headers={"x-api-key": "bob"})
        await test.ask("POST", "/v1/messages", json=chat_body(max_tokens=9, metadata={"user_id": '{"id":"a,b"}'}))
        assert await test.usage("team,tag:project", "calls", "cost") == [
            ("", "", 4, "0.40"),
            ("ml", "ads", 1, "2.00"),
            ("ml", "search", 2, "4.00"),
        ]
        assert await test.usage("user", team="ml") == [("eve",), ("joe",), ('{"id":"a,b"}',)]
        assert await test.usage("caller", user="joe") == [("bob",)]
        assert await test.usage("tag:project", "calls", tag=["project=search", "site==x"]) == [("search", 2)]
        assert await test.usage("month", "calls") == [("2026-03", 4), (this_month, 3)]
        assert await test.usage("caller", "calls", month="2026-03") == [("ann", 3), ("bob", 1)]

        assert await test.usage("caller,user", key="bob", team="ml") == [("bob", "joe")]
        assert await test.usage("caller", key="prom") == []
        for path in ("/v1/usage?caller=ann", "/v1/usage?by=owner", "/admin/adjustments", "/admin/top_ups"):
            assert (await test.ask("GET", path, "prom")).status_code == 403
    flags = "--by", "month,tag:site", "--month", this_month, "--tag", "project=search", "--team", "ml"
    assert run("usage", *flags, "--format", "csv")[1].split()[1].startswith(f"{this_month},'=x,2,")


async def test_huge_users_are_stored_short_and_add_no_totals(database):
    async with database.gateway(monthly_budget=1000) as test:
        for number in range(5):
            assert (await test.chat(user=f"=\0{number}{'x' * 200_000}", max_tokens=1)).status_code == 200
        assert [len(user) <= 400 for (user,) in await test.usage("user")] == [True] * 5
        sheet = await test.ask("GET", "/v1/usage?by=user&format=csv")
    assert all(line.startswith("'=") for line in sheet.text.splitlines()[1:])
    assert [len(database.sql(f"SELECT * FROM ledger_{name}")) for name in ("accounts", "months")] == [1, 1]


async def test_an_unpriced_model_is_not_shown_as_free(database, run):
    prices = {"sim": {"input": 0, "output": 1_000_000}, "free": {"input": 0, "output": 0}}
    async with database.gateway(SimulatedServer(["sim", "free", "other"], answer="one two"), prices=prices) as test:
        for model in ("sim", "free", "other", "other"):
            await test.chat(model=model)
        assert await test.usage("model", "cost", "unpriced_calls") == [
            ("free", "0.00", 0),
            ("other", None, 2),
            ("sim", "2.00", 0),
        ]
        assert await test.usage("caller", "calls", "cost", "unpriced_calls") == [("ann", 4, "2.00", 2)]
    assert run("usage", "--by", "model", "--model", "other")[1].splitlines()[1].split()[-2:] == ["unpriced", "2"]
    assert run("usage", "--by", "model", "--model", "other", "--format", "csv")[1].endswith(",unpriced,2,USD\r\n")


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
