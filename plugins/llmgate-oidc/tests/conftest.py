import contextlib
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from llmgate import hookimpl
from llmgate.testing import rig


@pytest.fixture(scope="session")
def idp():
    """The names in identity_provider.py. These tests are no package, so it cannot be imported."""
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("identity_provider.py"))))


@pytest.fixture
async def provider(idp):
    async with idp.identity_provider({"ann": {"email": "ann@example.com", "email_verified": True}}) as running:
        yield running


class SignInRig:
    """It is a plugin too, to see what the gateway takes a caller to be."""

    test = last = None

    @hookimpl
    def rewrite(self, call):
        self.last = call.caller
        return call

    async def call(self, token):
        return await self.test.chat(headers={"authorization": f"Bearer {token}"})

    async def status_of(self, token):
        return (await self.call(token)).status_code

    async def caller(self, token):
        self.last = None
        reply = await self.call(token)
        assert self.last is not None, reply.text
        return self.last

    async def refusal(self, token):
        reply = await self.call(token)
        return reply.status_code, reply.json()["error"]["message"]

    async def health(self):
        return (await self.test.gateway.status())["oidc"]


@pytest.fixture
def gateway(tmp_path):
    @contextlib.asynccontextmanager
    async def start(*plugins):
        signing_in = SignInRig()
        fixed = {"use": "auth", "keys": [{"name": "web", "key": "web-key"}, {"name": "dots", "key": "ey.a.b"}]}
        async with rig(plugins=[*plugins, fixed, signing_in], directory=tmp_path) as signing_in.test:
            yield signing_in

    return start
