import asyncio
import random
import socket
from contextlib import asynccontextmanager

import pytest

from llmgate import hookimpl
from llmgate.builtin.resume import Resume
from llmgate.builtin.vote import Vote
from llmgate.testing import check_plugin


class Forgetful:
    """Leaves `call_next` only when all went well."""

    def __init__(self):
        self.kept = []

    @hookimpl
    @asynccontextmanager
    async def handle(self, call, call_next):
        self.kept.append(entered := call_next(call))
        yield await entered.__aenter__()
        await entered.__aexit__(None, None, None)


class Stray:
    @hookimpl
    def observe(self):
        self.task = getattr(self, "task", None) or asyncio.create_task(asyncio.Event().wait())


class Unclosed:
    @hookimpl
    @asynccontextmanager
    async def lifespan(self):
        self.socket = socket.socket()
        yield


class Fickle:
    source = random.Random(0)

    @hookimpl
    def route(self, backends):
        return self.source.sample(backends, len(backends))


class PlainOnly:
    @hookimpl
    @asynccontextmanager
    async def handle(self, call, call_next):
        async with call_next(call) as reply:
            yield reply.with_json(reply.json())


@pytest.mark.parametrize(
    ("kind", "finding"),
    [
        (Forgetful, "an answer cut short, streamed: a slot is still held"),
        (Stray, "a task outlived the gateway: Event.wait"),
        (Unclosed, "1 socket(s) outlived the gateway"),
        (Fickle, "route gave different lists"),
        (PlainOnly, "success, streamed: Plugin 'PlainOnly' failed"),
    ],
)
async def test_each_kind_of_breach_is_reported(kind, finding):
    with pytest.raises(AssertionError) as caught:
        await check_plugin(plugin := kind())
    if kind is Unclosed:
        plugin.socket.close()
    assert finding in str(caught.value)


@pytest.mark.parametrize(("plugin", "fields"), [(Vote, {"redundancy": 3}), (Vote, {"n": 4}), (Resume, {})])
async def test_the_built_in_plugins_keep_the_contract(plugin, fields):
    await check_plugin(plugin(), fields=fields)


class Raising:
    @hookimpl
    async def observe(self):
        raise KeyError("usage")


class Barren:
    @hookimpl
    def route(self):
        return []


@pytest.mark.parametrize(("plugin", "words"), [(Raising, "observe raised KeyError"), (Barren, "no call succeeded")])
async def test_a_plugin_that_leaks_nothing_and_does_not_work_is_reported(plugin, words):
    with pytest.raises(AssertionError, match=words):
        await check_plugin(plugin())


class ChatOnly:
    @hookimpl
    def rewrite(self, call):
        return call if call.path != "/v1/responses" or call.get("messages")[-1] else None


class JsonOnly:
    @hookimpl
    def rewrite(self, call):
        return call.with_notes(size=len(call.json()))


@pytest.mark.parametrize(("plugin", "path"), [(ChatOnly(), "/v1/responses"), (JsonOnly(), "/v1/audio/transcriptions")])
async def test_a_plugin_that_fails_on_another_dialect_or_a_form_is_reported(plugin, path):
    with pytest.raises(AssertionError, match=f"{path}: Plugin"):
        await check_plugin(plugin)
