"""In any conversation, each turn's translated prompt is acceptable to a strict backend, and extends the last."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmgate.testing import Answer
from tests.translation.asking import IMAGE_BLOCK, WAYS, ask, history, results, returned, text, tools, user, with_effort
from tests.translation.backends import PNG, PNG_URL, running, sent, simulated, unmarked

words = st.sampled_from(["Yes.", "Très bien ", "A\n\nB"])
calls = st.lists(st.tuples(st.sampled_from(["look", "book"]), st.fixed_dictionaries({"city": words})), max_size=3)
turns = st.fixed_dictionaries(
    {
        "answer": st.builds(Answer, words | st.just(""), calls, words | st.just("")).filter(
            lambda answer: answer.text or answer.tool_calls
        ),
        "said": words,
        **dict.fromkeys(("streamed", "image", "reversed", "user", "system"), st.booleans()),
    }
)


def content(client, said, image):
    if not image or client == "ollama":
        return said
    return {
        "messages": [text(said), IMAGE_BLOCK],
        "responses": [{"type": "input_text", "text": said}, {"type": "input_image", "image_url": PNG_URL}],
        "chat": [text(said), {"type": "image_url", "image_url": {"url": PNG_URL}}],
    }[client]


def next_items(client, heard, turn):
    said = content(client, turn["said"], turn["image"])
    pairs = [(call_id, said) for call_id in heard.ids[:: -1 if turn["reversed"] else 1]]
    items = (results(client, *pairs) if pairs else []) + ([user(said)] if turn["user"] or not pairs else [])
    if client == "ollama" and turn["image"]:
        items = [item | {"images": [PNG]} for item in items]
    return returned(client, heard) + items + ([{"role": "system", "content": "A note."}] if turn["system"] else [])


def marked(message):
    """As Claude Code marks its last message, which it writes as a string again on the next turn."""
    *others, last = [text(message["content"])] if isinstance(message["content"], str) else message["content"]
    return message | {"content": [*others, last | {"cache_control": {"type": "ephemeral"}}]}


def prompt(request):
    request = unmarked(request)
    return [json.dumps(part) for part in (request["tools"], request.get("system"), *request["messages"])]


@pytest.fixture(scope="module", params=WAYS, ids="-on-".join)
def gateway(request):
    client, backend = request.param
    with running(simulated(backend)) as test:
        yield client, test


@settings(max_examples=30)
@given(st.lists(turns, min_size=2, max_size=5), st.booleans())
def test_each_turns_prompt_extends_the_last(gateway, conversation, thinks):
    client, test = gateway
    fields = {"tools": tools(client, "look", "book")} | (with_effort(client) if thinks else {})

    async def converse():
        items, prompts = [{"role": "system", "content": "Be brief."}, user("Hello")], []
        for turn in conversation:
            test.servers[0].script(turn["answer"])
            shown = [*items[:-1], marked(items[-1])] if client == "messages" else items
            heard = await ask(test, client, turn["streamed"], **history(client, shown), **fields)
            prompts.append(prompt(sent(test)))
            items = items + next_items(client, heard, turn)
        return prompts

    for earlier, later in itertools.pairwise(test.run(converse)):
        assert later[: len(earlier)] == earlier and len(later) > len(earlier)
    assert not test.servers[0].refusals
