"""Anthropic, Azure OpenAI and Gemini, as their documentation describes them."""

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse

from llmgate import Backend
from llmgate.testing import SimulatedServer, rig, serve
from tests.dialects import PATHS, ask, request
from tests.faults.mocks import DONE, completion, error_of, stream
from tests.support import fronting

KEY = "the-operators-key"


class Hosted:
    """`routes` has, for each path, the header that must carry the key and a function of the request."""

    def __init__(self, routes):
        self.routes, self.bodies = routes, []

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        header, answer = self.routes.get(request.url.path, (None, None))
        keys = {name: value.removeprefix("Bearer ") for name, value in request.headers.items() if KEY in value}
        self.bodies += [await request.json()] if request.method == "POST" else []
        if answer is None or keys != {header: KEY}:
            reply = JSONResponse({"error": {"message": "Resource not found"}}, 401 if answer else 404)
        else:
            reply = answer(request.query_params)
        await (JSONResponse(reply) if isinstance(reply, dict) else reply)(scope, receive, send)


def azure(chat=lambda query: completion(), lists=True):
    ready = [{"id": "sim", "model": "gpt-4o", "status": "succeeded"}, {"id": "new", "status": "creating"}]
    routes = {"/openai/v1/models": lambda query: {"data": [{"id": "gpt-4o"}]}, "/openai/v1/chat/completions": chat}
    routes |= {"/openai/deployments": lambda query: {"data": ready}} if lists else {}
    return Hosted({path: ("api-key", answer) for path, answer in routes.items()})


def gemini(chat=lambda query: completion()):
    first = {"models": [{"name": "models/sim", "inputTokenLimit": 1000}], "nextPageToken": "a b"}
    second = {"models": [{"name": "models/big", "inputTokenLimit": 9000}]}
    return Hosted(
        {
            "/v1beta/openai/models": ("authorization", lambda query: {"data": [{"id": "models/sim"}]}),
            "/v1beta/models": ("x-goog-api-key", lambda query: second if query.get("pageToken") == "a b" else first),
            "/v1beta/openai/chat/completions": ("authorization", chat),
        }
    )


async def contexts(test):
    return {model["id"]: model.get("context_length") for model in (await test.client.get("/v1/models")).json()["data"]}


@pytest.mark.parametrize(
    ("host", "kind"),
    [
        ("api.anthropic.com", "anthropic"),
        ("mine.openai.azure.com", "azure"),
        ("generativelanguage.googleapis.com", "gemini"),
        ("api.anthropic.com.example.com", None),
    ],
)
def test_a_kind_is_known_by_its_host(host, kind):
    assert (Backend(f"https://{host}").kind, Backend(f"https://{host}", kind="openai").kind) == (kind, "openai")


async def test_anthropics_models_are_read_from_every_page():
    names = ["sim", *(f"model-{number}" for number in range(1000))]
    server = SimulatedServer(names, kind="anthropic", api_key=KEY, context=5000)
    async with rig((server, {"kind": "anthropic", "api_key": KEY})) as test:
        assert await contexts(test) == dict.fromkeys(names, 5000)
        await test.chat()
        await test.client.post(PATHS["messages"], json=request("messages"), headers={"anthropic-version": "2026-10-21"})
    assert [sent.headers["anthropic-version"] for sent in server.requests] == ["2023-06-01", "2026-10-21"]
    assert all(sent.headers["x-api-key"] == KEY and "authorization" not in sent.headers for sent in server.requests)


@pytest.mark.parametrize(("make", "models"), [(azure, {"sim": None}), (gemini, {"sim": 1000, "big": 9000})])
async def test_a_bare_host_and_a_key_serve_every_dialect(make, models):
    async with (
        serve(make(), lifespan="off") as api,
        fronting({"url": api.url, "kind": make.__name__, "api_key": KEY}) as test,
    ):
        assert await contexts(test) == models
        assert [(await ask(test.url, dialect, stream=False)).text for dialect in PATHS] == ["Fine."] * 4


async def test_an_azure_that_lists_no_deployments_asks_for_them():
    async with serve(azure(lists=False), lifespan="off") as api:
        options = {"url": api.url, "kind": "azure", "api_key": KEY}
        async with fronting(options) as test:
            assert "name them in `models`" in test.gateway.pool.get("backend-1").note
        async with fronting(options | {"models": ["sim"]}) as test:
            assert (await test.chat()).status_code == 200


@pytest.mark.parametrize(
    ("make", "status", "message", "expected"),
    [
        (azure, 404, "The API deployment for this resource does not exist.", (502, "backend_misconfigured")),
        (
            azure,
            400,
            "The response was filtered due to Azure OpenAI's content management policy.",
            (400, "backend_rejected"),
        ),
        (gemini, 400, "API key not valid. Please pass a valid API key.", (502, "backend_misconfigured")),
        (gemini, 429, "Your prepayment credits are depleted.", (502, "backend_misconfigured")),
        (
            gemini,
            400,
            "The input token count (1200) exceeds the maximum number of tokens allowed (1000).",
            (400, "context_length_exceeded"),
        ),
    ],
)
async def test_their_errors_are_told_apart(make, status, message, expected):
    error = {"error": {"message": message}}
    async with serve(
        make(lambda query: JSONResponse([error] if make is gemini else error, status)), lifespan="off"
    ) as api:
        async with fronting({"url": api.url, "kind": make.__name__, "api_key": KEY, "routes": ["chat"]}) as test:
            assert error_of(await test.client.post(PATHS["responses"], json=request("responses"))) == expected


async def test_geminis_tool_calls_are_numbered_and_get_their_signature_back():
    signed = {"extra_content": {"google": {"thought_signature": "signed"}}}
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    deltas = [{"role": "assistant", "tool_calls": [calls[0] | signed]}, {"tool_calls": [calls[1]]}]
    chunks = [
        {"choices": [{"index": 0, "delta": deltas[0]}]},
        {"choices": [{"index": 0, "delta": deltas[1], "finish_reason": "stop"}]},
    ]
    server = gemini(lambda query: stream(*chunks, DONE))
    async with (
        serve(server, lifespan="off") as api,
        fronting({"url": api.url, "kind": "gemini", "api_key": KEY}) as test,
    ):
        native = (await test.chat(stream=True, tools=[])).text
        assert '"index":1' in native and '"finish_reason":"tool_calls"' in native
        assert (await ask(test.url, "messages", stream=True)).calls == [("f", {}), ("g", {})]
        history = [{"role": "user", "content": "Hello"}]
        for name in ("f", "from-another-model"):
            history.append(
                {"role": "assistant", "content": [{"type": "tool_use", "id": name, "name": "f", "input": {}}]}
            )
            history.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": name}]})
        await test.client.post(PATHS["messages"], json=request("messages", messages=history, stream=True))
    sent = [message["tool_calls"][0] for message in server.bodies[-1]["messages"] if "tool_calls" in message]
    assert [call["extra_content"]["google"]["thought_signature"] for call in sent] == [
        "signed",
        "skip_thought_signature_validator",
    ]
