"""Prices for each backend, and for images and audio."""

import asyncio
import io
import wave

import pytest
from llmgate_ledger import Ledger, money
from starlette.responses import JSONResponse, PlainTextResponse

from llmgate import Backend, State, Usage
from llmgate.testing import Answer, Refusal, SimulatedServer, until

LONG = " ".join(["word"] * 100)
MEDIA = {"sim": {"image": 3, "second": 2, "character": 1_000_000}}
ROUTES = {"routes": ["chat", "images", "speech", "transcriptions"]}


def per_token(amount):
    return {"prices": {"si*": {"input": 0, "output": amount * 1_000_000}}}


def answering(response):
    class Server(SimulatedServer):
        async def __call__(self, scope, receive, send):
            await (response if scope.get("method") == "POST" else super().__call__)(scope, receive, send)

    return Server(), ROUTES


def wav(seconds):
    with wave.open(file := io.BytesIO(), "wb") as audio:
        audio.setparams((1, 2, 16_000, 0, "NONE", ""))
        audio.writeframes(bytes(int(seconds * 32_000)))
    return file.getvalue()


def test_a_backends_own_price_beats_a_glob_and_then_the_models():
    backends = {"gpu-*": per_token(2), "gpu-1": per_token(3), "gpu-2": {"prices": {"other": {"image": 1}}}}
    pricing = Ledger(backends=backends, **per_token(1)).pricing
    costs = [pricing.rate("sim", backend=name).cost(Usage(0, 1)) for name in ("cpu", "gpu-1", "gpu-2")]
    assert costs == [money.ONE, 3 * money.ONE, 2 * money.ONE]


def test_a_globs_price_for_tokens_does_not_cover_images():
    prices = {"flux": {"image": 3}, "gpt-image": {"input": 1, "output": 1}, "*": {"input": 1, "output": 1}}
    pricing = Ledger(prices=prices, backends={"a": {"prices": {"*": {"input": 2, "output": 2}}}}).pricing
    assert pricing.rate("flux", backend="a", unit="image").cost(Usage(0, 0), 2) == 6 * money.ONE
    assert [pricing.rate(model, unit="image") is None for model in ("gpt-image", "other")] == [False, True]


async def test_a_call_reserves_for_the_dearest_backend_and_pays_the_one_that_served(database):
    cheap, dear = SimulatedServer(answer=LONG), (SimulatedServer(answer=LONG), {"overflow_after": 0})
    async with database.gateway(cheap, dear, monthly_budget=40, backends={"b": per_token(4)}) as test:
        assert (await test.get("/v1/estimate_cost", model="sim", tokens=10))["cost"] == "40.00"
        assert [(await test.chat(max_tokens=tokens)).status_code for tokens in (11, 10)] == [402, 200]
        test.gateway.pool.set_state(test.gateway.pool.get("a"), State.DRAINING, "")
        assert (await test.chat()).json()["usage"]["completion_tokens"] == 7
        assert await test.usage("backend", "cost") == [("", "0.00"), ("a", "10.00"), ("b", "28.00")]


async def test_a_dearer_backend_that_joins_while_a_call_waits_is_reserved_for(sqlite):
    busy, late = SimulatedServer(slots=1, answer=Answer(hold=(hold := asyncio.Event()))), SimulatedServer(answer=LONG)
    async with sqlite.gateway(busy, callers={"ann": {"monthly_budget": 20}}, backends={"late": per_token(4)}) as test:
        ahead = asyncio.create_task(test.chat(headers={"x-api-key": "bob"}))
        await until(lambda: busy.active)
        queued = asyncio.create_task(test.chat())
        await until(lambda: test.gateway.waiting)
        test.gateway.pool.add(Backend(name="late", app=late, models=["sim"], slots=1), State.READY)
        assert (await queued).json()["usage"]["completion_tokens"] == 5
        hold.set()
        await ahead


async def test_a_limited_caller_goes_only_to_backends_with_a_price(sqlite):
    servers = SimulatedServer(), SimulatedServer()
    async with sqlite.gateway(*servers, monthly_budget=100, prices={}, backends={"b": per_token(1)}) as test:
        assert [(await test.chat(str(number), max_tokens=1)).status_code for number in range(4)] == [200] * 4
        test.gateway.pool.set_state(test.gateway.pool.get("b"), State.DRAINING, "")
        assert (await test.chat(max_tokens=1)).status_code == 503
        assert [len(server.requests) for server in servers] == [0, 4]


async def test_images_are_reserved_as_asked_and_charged_as_made(database):
    server = answering(JSONResponse({"data": [{"b64_json": "AA=="}] * 2}))
    async with database.gateway(server, prices=MEDIA, monthly_budget=10) as test:
        for count, status in ((4, 402), ("4", 402), (10**400, 402), (3, 200)):
            reply = await test.ask("POST", "/v1/images/generations", json={"model": "sim", "prompt": "A", "n": count})
            assert reply.status_code == status
            assert status == 200 or reply.json()["error"]["param"] == "n"
        assert await test.usage("unit", "quantity", "cost", backend="a") == [("image", 2, "6.00")]
        assert (await test.chat()).json()["error"]["code"] == "no_price"
    assert database.discrepancies() == []


async def test_speech_is_charged_by_character_unless_it_fails(sqlite):
    (server := SimulatedServer()).script(Refusal(400))
    async with sqlite.gateway((server, ROUTES), prices=MEDIA, monthly_budget=9) as test:
        replies = [
            await test.ask("POST", "/v1/audio/speech", json={"model": "sim", "input": "héé 你"}) for _ in range(3)
        ]
        assert [reply.status_code for reply in replies] == [400, 200, 402]
        assert (replies[2].json()["error"]["param"], await test.wallet()) == ("input", (4, 5, 0))


@pytest.mark.parametrize(
    ("file", "response", "seconds"),
    [
        (wav(2.5), JSONResponse({"text": "a", "usage": {"type": "duration", "seconds": 7}}), 7),
        (wav(2.5), JSONResponse({"text": "a", "duration": "8.2"}), 9),
        (wav(2.5), JSONResponse({"text": "a", "duration": -1, "usage": []}), 3),
        (wav(2), PlainTextResponse("a"), 2),
        (wav(2.5)[:40] + b"\xff" * 4 + wav(2.5)[44:], PlainTextResponse("a"), 3),
        (b"\x1aE\xdf\xa3" + bytes(60_000), PlainTextResponse("a"), 4),
        (wav(1)[:12] + bytes(200_000) + wav(1)[12:], PlainTextResponse("a"), 15),
    ],
    ids=["usage", "duration", "nonsense", "header", "piped", "unknown format", "damaged"],
)
async def test_a_transcription_is_charged_by_the_answers_seconds_or_else_the_files(sqlite, file, response, seconds):
    async def transcribe(audio):
        return await test.ask("POST", "/v1/audio/transcriptions", data={"model": "sim"}, files={"file": ("a", audio)})

    async with sqlite.gateway(answering(response), prices=MEDIA, monthly_budget=30) as test:
        assert (await transcribe(wav(16))).json()["error"]["param"] == "file"
        assert (await transcribe(file)).status_code == 200
        assert await test.usage("unit", "quantity", "cost", backend="a") == [("second", seconds, f"{2 * seconds}.00")]
