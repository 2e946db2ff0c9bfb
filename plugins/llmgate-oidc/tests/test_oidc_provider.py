"""Rotation of the provider's keys, and its faults."""

import asyncio

import jwt
import pytest
import trustme
from cryptography.hazmat.primitives.asymmetric import rsa
from llmgate_oidc import Oidc
from starlette.responses import JSONResponse, RedirectResponse, Response

from llmgate import ConfigError


async def reaches(test, token, status):
    async with asyncio.timeout(20):
        while await test.status_of(token) != status:
            await asyncio.sleep(0.02)


async def test_a_new_key_works_at_once_and_unknown_keys_cannot_flood_the_provider(provider, gateway):
    async with gateway(provider.plugin(cooldown=3600)) as test:
        old = provider.token()
        assert await test.status_of(old) == 200
        provider.rotate("second")
        tokens = [old, *(provider.token(f"p{n}") for n in range(10))]
        assert await asyncio.gather(*map(test.status_of, tokens)) == [200] * 11
        for number in range(30):
            token = jwt.encode(provider.claims(), provider.key, "RS256", {"kid": str(number)})
            assert await test.status_of(token) == 401
        assert provider.fetches == 2


async def test_an_unknown_key_is_asked_for_again_after_the_cooldown(provider, gateway):
    async with gateway(provider.plugin(cooldown=0.2)) as test:
        for kid in ("first", "second", "other"):
            provider.rotate(kid)
            await reaches(test, provider.token(), 200)
        assert provider.fetches == 3


async def test_a_withdrawn_key_stops_working_even_for_a_cached_token(provider, gateway):
    async with gateway(provider.plugin(refresh=0.1)) as test:
        token = provider.token()
        assert await test.status_of(token) == 200
        provider.published.clear()
        await reaches(test, token, 401)


async def test_a_provider_that_is_down_at_the_start_gives_503_until_it_is_back(provider, gateway):
    await provider.socket.kill()
    async with gateway(provider.plugin(cooldown=0.1)) as test:
        reply = await test.call(token := provider.token())
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "provider_unavailable")
        assert "retry-after" in reply.headers and "cannot be reached" in (await test.health())["error"]
        assert await test.status_of("web-key") == 200
        await provider.socket.start()
        await reaches(test, token, 200)


async def test_in_an_outage_known_keys_verify_until_max_stale(provider, gateway):
    brief = provider.plugin(refresh=0.1, max_stale=0.5)
    async with gateway(provider.plugin(cooldown=3600)) as test, gateway(brief) as strict:
        assert [await one.status_of(provider.token()) for one in (test, strict)] == [200, 200]
        provider.response, cached, fresh = Response(status_code=500), provider.token(), provider.token("bob")
        await reaches(strict, cached, 503)
        provider.rotate("second")
        fetches = provider.fetches
        assert [await test.status_of(provider.token()) for _ in range(5)] == [503] * 5
        assert await test.status_of(fresh) == 200 and provider.fetches == fetches + 1


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"discovery": {"issuer": "https://other.test"}}, "calls itself 'https://other.test'"),
        ({"discovery": {"jwks_uri": "file:///keys"}}, "not an https URL"),
        ({"discovery": {"jwks_uri": None}}, "not an https URL"),
        ({"response": Response("<html>")}, "not a JSON object"),
        ({"response": Response(" " * 2**21)}, "larger than 1 MiB"),
        ({"response": JSONResponse({})}, "no list of `keys`"),
        ({"response": RedirectResponse("/jwks")}, "status 307"),
    ],
)
async def test_a_faulty_provider_gives_503_and_the_status_has_the_cause(provider, gateway, fault, cause):
    vars(provider).update(fault)
    async with gateway(provider.plugin()) as test:
        assert await test.status_of(provider.token()) == 503
        assert cause in (await test.health())["error"]


async def test_a_provider_that_hangs_is_given_up_on(provider, gateway):
    provider.hold = asyncio.Event()
    async with gateway(provider.plugin(timeout=0.2)) as test:
        assert await test.status_of(provider.token()) == 503
        assert "did not answer" in (await test.health())["error"]
    provider.hold.set()


async def test_keys_that_are_unfit_for_signing_are_left_out(provider, gateway, idp):
    good = provider.published["first"]
    unfit = [
        good | {"use": "enc"},
        good | {"key_ops": ["encrypt"]},
        good | {"n": 5},
        {"kty": "oct", "k": "c2VjcmV0"},
        {"kty": ["RSA"]},
        "text",
        idp.public_jwk(rsa.generate_private_key(65537, 1024), "RS256"),
        jwt.get_algorithm_by_name("RS256").to_jwk(provider.key, as_dict=True) | {"key_ops": ["verify"]},
    ]
    provider.published |= dict(enumerate(unfit))
    async with gateway(provider.plugin()) as test:
        assert await test.status_of(provider.token()) == 200
        assert (await test.health())["signing_keys"] == 1


async def test_jwks_url_replaces_discovery(provider, gateway):
    async with gateway(provider.plugin(issuer="urn:corp", jwks_url=f"{provider.issuer}/jwks")) as test:
        assert (await test.caller(provider.token(iss="urn:corp"))).name == "urn:corp#ann"


async def test_the_providers_certificate_is_checked(gateway, idp, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    async with idp.identity_provider(ssl_certfile=tmp_path / "server.pem") as provider:
        for options, status in (({}, 503), ({"ca_file": "ca.pem"}, 200)):
            async with gateway(provider.plugin(**options)) as test:
                assert await test.status_of(provider.token()) == status


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"issuer": "http://login.test"}, "`issuer` must be an https URL"),
        ({"issuer": "http://127.0.0.1.test"}, "`issuer` must be an https URL"),
        ({"issuer": "https://user:secret@login.test"}, "`issuer` must be an https URL"),
        ({"jwks_url": "http://login.test/keys"}, "`jwks_url` must be an https URL"),
        ({"audience": ""}, "audience"),
        ({"audience": []}, "audience"),
        ({"leeway": 3600}, "leeway"),
        ({"refresh": 7200}, "longer than `refresh`"),
        ({"rules": [{"role": "admin"}]}, "everyone an admin"),
        ({"rules": [{"limits": {"rpm": 1}}]}, "calls_per_minute"),
        ({"rules": [{"wen": {"groups": "x"}}]}, "Did you mean 'when'"),
    ],
)
def test_unsafe_options_are_refused(options, cause):
    with pytest.raises(ConfigError, match=cause):
        Oidc(**{"issuer": "https://login.test", "audience": "llmgate"} | options)
