"""Any JSON at any place of a valid request is answered, or gets a 400 that names the place."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.translation.asking import GENERATE_WAYS, WAYS, ask, complaint, request, send
from tests.translation.backends import Says, running, scripted
from tests.translation.samples import SAMPLES

ABSENT = object()
KEYS = st.sampled_from(["type", "text", "name", "role", "content", "function", "id", "schema"])
WORDS = st.sampled_from(["text", "function", "assistant", "tool", "none", "image", "llmgate.1.MQ==", "llmgate1-_w"])
scalars = st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text(max_size=4) | WORDS


def nested(inner):
    return scalars | st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3)


values = nested(nested(scalars))


def places(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in inner:
        yield (*path, key)
        if key not in ("properties", "required"):  # Nothing reads the inside of a schema.
            yield from places(item, (*path, key))


def replaced(value, path, new):
    copy, (key, *rest) = value.copy(), path
    copy[key] = replaced(value[key], rest, new) if rest else new
    if copy[key] is ABSENT:
        del copy[key]
    return copy


async def check(test, client, place, value, streamed):
    reply = await send(test, *request(client, streamed, **replaced(SAMPLES[client], place, value)))
    assert reply.status_code in (200, 400), (place, value, reply.text)
    if reply.status_code == 200:
        assert test.records[-1].outcome == "ok", (place, value, reply.text)
        return
    error = reply.json()["error"]
    said = f"{complaint(reply)} {error.get('param') if isinstance(error, dict) else ''}"
    # A choice that no tool meets is as much the fault of the one field as of the other.
    assert place[0] in said or (place[0] == "tools" and "tool_choice" in said), (place, value, said)


@pytest.fixture(scope="module", params=WAYS + GENERATE_WAYS, ids="-on-".join)
def gateway(request):
    client, backend = request.param
    with running(scripted(backend, Says("Fine.", "Hm."))) as test:
        test.run(lambda: ask(test, client, **SAMPLES[client]))
        yield client, test


def test_a_number_or_a_list_at_each_place_is_answered_or_refused_by_name(gateway):
    client, test = gateway
    for place in places(SAMPLES[client]):
        test.run(check, test, client, place, 7, False)
        test.run(check, test, client, place, [[None, "x"]], True)


@settings(max_examples=100)
@given(st.integers(0, 1000), values | st.just(ABSENT), st.booleans())
def test_any_json_at_any_place_is_answered_or_refused_by_name(gateway, number, value, streamed):
    client, test = gateway
    every = list(places(SAMPLES[client]))
    test.run(check, test, client, every[number % len(every)], value, streamed)
