import pytest

from llmgate import ConfigError, Gateway, hookimpl
from llmgate.builtin.params import Params
from llmgate.testing import Refusal, SimulatedServer, check_plugin, rig
from tests.dialects import PATHS, request

RULE = {"defaults": {"temperature": 0.2, "stop": "END"}, "overrides": {"top_p": 0.9, "max_tokens": 7}, "drop": ["user"]}
# What a client sends, and what the backend should get, in each dialect.
CASES = {
    "chat": (
        {"top_p": 0.1, "user": "u", "max_completion_tokens": 99},
        {"temperature": 0.2, "stop": "END", "top_p": 0.9, "max_tokens": 7},
    ),
    "messages": (
        {"top_p": 0.1, "metadata": {"user_id": "u"}},
        {"temperature": 0.2, "stop_sequences": ["END"], "top_p": 0.9, "max_tokens": 7},
    ),
    "ollama": (
        {"options": {"top_p": 0.1, "num_ctx": 512, "num_predict": -1}},
        {"options": {"num_ctx": 512, "temperature": 0.2, "stop": ["END"], "top_p": 0.9, "num_predict": 7}},
    ),
    # Responses has no `stop`, so it is translated.
    "responses": ({"top_p": 0.1, "user": "u"}, {"temperature": 0.2, "stop": "END", "top_p": 0.9, "max_tokens": 7}),
}


def settings(server):
    return {k: v for k, v in server.requests[-1].json.items() if k not in ("model", "messages", "input", "stream")}


@pytest.mark.parametrize("dialect", PATHS)
@pytest.mark.parametrize("where", [{"models": {"sim": RULE}}, {"backends": {"a": RULE}}], ids=["model", "backend"])
async def test_one_rule_holds_in_every_dialect(dialect, where):
    sent, expected = CASES[dialect]
    async with rig(SimulatedServer(kind="ollama"), plugins=[{"use": "params", **where}]) as test:
        assert (await test.client.post(PATHS[dialect], json=request(dialect, **sent))).status_code == 200
    assert settings(test.servers[0]) == expected


@pytest.mark.parametrize(
    ("dialect", "own"),
    [
        ("chat", {"temperature": 0, "reasoning_effort": "high"}),
        ("messages", {"temperature": 0, "output_config": {"effort": "high"}, "max_tokens": 100}),
        ("responses", {"temperature": 0, "reasoning": {"effort": "high", "summary": "auto"}}),
        ("ollama", {"options": {"temperature": 0}, "think": False}),
    ],
)
async def test_a_default_never_replaces_the_clients_own_even_a_zero(dialect, own):
    plugin = {"use": "params", "models": {"s*": {"defaults": {"temperature": 1, "reasoning_effort": "low"}}}}
    async with rig(SimulatedServer(kind="ollama"), plugins=[plugin]) as test:
        await test.client.post(PATHS[dialect], json=request(dialect, **own))
    assert settings(test.servers[0]) == own


async def test_an_alias_outranks_its_model_and_a_backends_override_outranks_both():
    models = {
        "*": {"defaults": {"seed": 1, "top_k": 1, "chat_template_kwargs": {"a": 1, "b": 1}}, "overrides": {"min_p": 1}},
        "sim": {"defaults": {"seed": 2, "top_k": 2}, "overrides": {"min_p": 2, "top_p": 2}},
        "fast": {"defaults": {"seed": 3}, "overrides": {"min_p": 3, "top_p": 3}},
    }
    params = {"use": "params", "models": models, "backends": {"a": {"overrides": {"top_p": 4}}}}
    async with rig(plugins=[params, {"use": "prefix", "aliases": {"fast": "sim"}}]) as test:
        await test.chat(model="fast", chat_template_kwargs={"b": 0})
    assert settings(test.servers[0]) == {
        "seed": 3,
        "top_k": 2,
        "min_p": 3,
        "top_p": 4,
        "chat_template_kwargs": {"a": 1, "b": 0},
    }


async def test_a_fallback_gets_its_own_settings_and_the_clients_back():
    models = {"sim": {"overrides": {"top_p": 0.1, "seed": 1}, "drop": ["user"]}, "spare": {"defaults": {"seed": 2}}}
    plugins = [{"use": "params", "models": models}, {"use": "failover", "fallbacks": {"sim": ["spare"]}}]
    async with rig(SimulatedServer(answer=Refusal(500)), SimulatedServer(["spare"]), plugins=plugins) as test:
        await test.chat(top_p=0.5, user="u")
    assert [settings(server) for server in test.servers] == [
        {"top_p": 0.1, "seed": 1},
        {"top_p": 0.5, "user": "u", "seed": 2},
    ]


async def test_a_backends_rule_cannot_raise_the_cap_of_a_call_that_is_charged():
    plugins = [
        {"use": "params", "backends": {"*": {"overrides": {"max_tokens": 500}}}},
        {"use": "limits", "tokens_per_day": 999},
    ]
    async with rig(plugins=plugins) as test:
        await test.chat(max_tokens=5)
    assert settings(test.servers[0]) == {"max_tokens": 5}


async def test_no_spelling_gets_round_an_override_and_the_user_is_still_known():
    users = []

    class Users:
        @hookimpl
        def observe(self, call):
            users.append(call.user)

    plugin = {"use": "params", "models": {"sim": {"overrides": {"top_p": 0.9}, "drop": ["user"]}}}
    async with rig(SimulatedServer(kind="ollama"), plugins=[plugin, Users()]) as test:
        await test.chat(top_p=0.9, TOP_P=0.1, User="x", user="ada")
        assert settings(test.servers[0]) == {"top_p": 0.9}
        await test.client.post(PATHS["messages"], json=request("messages", metadata={"user_id": "bob"}))
        await test.client.post(PATHS["responses"], json=request("responses", safety_identifier="cy"))
    assert users == ["ada", "bob", "cy"]


async def test_an_embedding_gets_no_sampling_and_anthropic_is_not_sent_what_it_lacks():
    plugin = {
        "use": "params",
        "models": {"*": {"defaults": {"temperature": 1, "seed": 1}}, "e": {"defaults": {"dimensions": 8}}},
    }
    async with rig(
        SimulatedServer(["e"]), (SimulatedServer(kind="anthropic"), {"kind": "anthropic"}), plugins=[plugin]
    ) as test:
        await test.client.post("/v1/embeddings", json={"model": "e", "input": "Hi"})
        reply = await test.client.post(PATHS["messages"], json=request("messages"))
    assert [settings(server) for server in test.servers] == [{"dimensions": 8}, {"max_tokens": 100, "temperature": 1}]
    assert reply.headers["x-llmgate-left-out"] == "seed"


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({"overrides": {"n": 4}}, "'n' cannot be set"),
        ({"drop": ["Model"]}, "'model' cannot"),
        ({"default": {}}, "'defaults'"),
        ({"defaults": {"max_tokens": 0}}, "positive"),
    ],
)
def test_a_mistake_is_named(rule, cause):
    with pytest.raises(ConfigError, match=f"models.coder.*{cause}"):
        Gateway([], [{"use": "params", "models": {"coder": rule}}])


async def test_it_keeps_the_contract():
    await check_plugin(Params(models={"*": {"defaults": {"temperature": 0}}}))


SCHEMA = {"type": "object"}
TOOL = {"name": "f", "input_schema": SCHEMA}
OWN = {
    "messages": {
        "tools": [TOOL],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    },
    "responses": {
        "tools": [{"type": "function", "name": "f"}],
        "tool_choice": {"type": "function", "name": "f"},
        "parallel_tool_calls": False,
        "text": {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
    },
}
OURS = {
    "tool_choice": "required",
    "parallel_tool_calls": True,
    "response_format": {"type": "json_object"},
    "reasoning_effort": "none",
}
THEIRS = {
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "parallel_tool_calls": False,
    "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
    "reasoning_effort": "low",
}


@pytest.mark.parametrize("dialect", OWN)
@pytest.mark.parametrize(
    ("rule", "expected"), [({"defaults": OURS}, THEIRS), ({"overrides": OURS}, OURS), ({"drop": [*OURS]}, {})]
)
async def test_settings_that_each_dialect_shapes_in_its_own_way(dialect, rule, expected):
    async with rig(
        SimulatedServer(kind="openai", routes=["chat"]), plugins=[{"use": "params", "models": {"sim": rule}}]
    ) as test:
        reply = await test.client.post(PATHS[dialect], json=request(dialect) | OWN[dialect])
    assert reply.status_code == 200, reply.text
    assert {name: value for name, value in settings(test.servers[0]).items() if name in OURS} == expected
