import asyncio
import hmac
import json
import logging
import time

import jwt
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from jwt.utils import base64url_encode
from llmgate_oidc import plugin

from llmgate import Caller
from llmgate.testing import loopback_client


def unsigned(header, claims):
    return b".".join(base64url_encode(json.dumps(part).encode()) for part in (header, claims))


async def test_a_token_from_the_providers_endpoint_signs_a_person_in_as_a_user(provider, gateway):
    async with gateway(provider.plugin()) as test, loopback_client(provider.issuer) as client:
        token = (await client.post("/token", data={"username": "ann"})).json()["access_token"]
        assert await test.status_of(token) == 200
        assert test.last == Caller(f"{provider.issuer}#ann", key_id=f"oidc:{provider.issuer}", signed_in=True)
        assert (await test.test.chat(headers={"x-api-key": token})).status_code == 200
        assert await test.test.gateway.callers(test.last.name) == []
        assert token not in repr([request.headers for request in test.test.servers[0].requests])


@pytest.mark.parametrize("algorithm", ["PS256", "ES256", "ES512", "EdDSA"])
async def test_other_asymmetric_algorithms_work_with_or_without_a_kid(provider, gateway, algorithm):
    provider.rotate("second", algorithm)
    async with gateway(provider.plugin(audience=["other", "llmgate"])) as test:
        tokens = provider.token(aud=["llmgate", "x"]), jwt.encode(provider.claims(), provider.key, algorithm)
        assert [await test.status_of(token) for token in tokens] == [200, 200]


async def test_a_bad_token_is_a_401_that_names_the_cause_and_is_never_logged(provider, gateway, idp, caplog):
    caplog.set_level(logging.DEBUG)
    now, claims, other = int(time.time()), provider.claims(), idp.private_key("other", "RS256")
    public = provider.key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    confused = unsigned({"alg": "HS256", "kid": "first"}, claims)
    head, _, signature = provider.token().split(".")
    bad = [
        (provider.token(exp=now - 60), "has expired"),
        (provider.token(nbf=now + 600), "not valid yet"),
        (provider.token(exp=None), "no claim 'exp'"),
        (provider.token(exp=float("inf")), "malformed"),
        (provider.token(exp=[1]), "malformed"),
        (provider.token(aud="other"), "another audience"),
        (provider.token(aud="llmgate-2"), "another audience"),
        (provider.token(aud=None), "no claim 'aud'"),
        (provider.token(iss=f"{provider.issuer}/other"), "no valid API key"),
        (provider.token(iss=None), "no valid API key"),
        (jwt.encode(claims, None, "none"), "must be signed"),
        ((confused + b"." + base64url_encode(hmac.digest(public, confused, "sha256"))).decode(), "must be signed"),
        (unsigned({"alg": ["RS256"]}, claims).decode() + ".", "must be signed"),
        (unsigned({"alg": "RS256", "kid": "first"}, claims).decode() + ".", "wrong signature"),
        (f"{head}.{provider.token('root').split('.')[1]}.{signature}", "wrong signature"),
        (jwt.encode(claims, other, "RS256", {"kid": "first"}), "wrong signature"),
        (jwt.encode(claims, provider.key, "PS256", {"kid": "first"}), "wrong signature"),
        (jwt.encode(claims, other, "RS256", {"jwk": idp.public_jwk(other, "RS256")}), "not signed by"),
        (jwt.encode(claims, other, "RS256", {"kid": "other"}), "not signed by"),
        (jwt.encode(claims, provider.key, "RS256", {"typ": "logout+jwt"}), "neither an access token"),
        (f"{head}.{base64url_encode(b'[' * 5000).decode()}.{signature}", "no valid API key"),
    ]
    async with gateway(provider.plugin()) as test:
        for token, cause in bad:
            status, message = await test.refusal(token)
            assert status == 401 and cause in message, (cause, message)
        assert await test.status_of(provider.token(nbf=now + 5)) == 200
    assert head not in caplog.text


async def test_api_keys_pass_on_even_while_the_provider_hangs(provider, gateway):
    provider.hold = asyncio.Event()
    async with gateway(provider.plugin(timeout=60)) as test:
        waiting = asyncio.create_task(test.status_of(provider.token()))
        assert [(await test.caller(key)).name for key in ("web-key", "ey.a.b")] == ["web", "dots"]
        assert not waiting.done()
        provider.hold.set()
        assert await waiting == 200


async def test_a_token_is_verified_once_and_cached_only_until_it_expires(provider, gateway, monkeypatch):
    decode, verified = jwt.decode, []
    monkeypatch.setattr(
        jwt, "decode", lambda token, *rest, **more: verified.append(token) or decode(token, *rest, **more)
    )
    monkeypatch.setattr(plugin, "CACHED_TOKENS", 3)
    async with gateway(provider.plugin(leeway=0)) as test:
        token = provider.token()
        assert [await test.status_of(token) for _ in range(5)] == [200] * 5 and len(verified) == 1
        for number in range(5):
            await test.caller(provider.token(f"p{number}"))
        assert (await test.health())["cached_tokens"] == 3
        await test.caller(brief := provider.token(exp=int(time.time()) + 2))
        async with asyncio.timeout(10):
            while await test.status_of(brief) == 200:
                await asyncio.sleep(0.1)
        assert await test.refusal(brief) == (401, "The token has expired.")


async def test_two_issuers_keep_their_people_and_their_keys_apart(provider, gateway, idp):
    async with idp.identity_provider(kid="other") as second:
        async with gateway(provider.plugin(), second.plugin(name="partners")) as test:
            names = [(await test.caller(one.token("1"))).name for one in (provider, second)]
            assert names == [f"{provider.issuer}#1", f"{second.issuer}#1"]
            assert (provider.fetches, second.fetches) == (1, 1)
            assert await test.status_of(second.token(iss=provider.issuer)) == 401
