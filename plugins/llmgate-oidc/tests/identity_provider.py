"""An OpenID Connect provider for tests. It signs whatever it is asked to, so it runs only on loopback.

async with identity_provider({"ann": {"email": "ann@example.com", "email_verified": True}}) as provider:
    provider.plugin(name_claim="email")  # The gateway's entry in `plugins`.
    provider.token("ann", groups=["ml"])  # Or POST username=ann to f"{provider.issuer}/token".
"""

import contextlib
import functools
import time
from urllib.parse import parse_qsl

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from llmgate.testing import serve

AUDIENCE = "llmgate"


@functools.cache
def private_key(kid, algorithm):
    """Kept, since an RSA key is slow to make. Providers that use one `kid` therefore have the same key."""
    if algorithm == "EdDSA":
        return ed25519.Ed25519PrivateKey.generate()
    if algorithm.startswith("ES"):
        return ec.generate_private_key(
            {"ES256": ec.SECP256R1, "ES384": ec.SECP384R1, "ES512": ec.SECP521R1}[algorithm]()
        )
    return rsa.generate_private_key(65537, 2048)


def public_jwk(key, algorithm, **fields):
    return jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True) | fields


class IdentityProvider:
    def __init__(self, people, kid):
        self.people = people
        """Each person's claims, by user name."""
        self.published = {}
        """The JWKs, by `kid`."""
        self.discovery = {}
        """Fields that replace those of the discovery document."""
        self.fetches = 0
        self.hold = None
        """An event that a fetch of the keys waits for."""
        self.response = None
        """What to answer in place of the keys."""
        self.socket = self.issuer = None
        self.rotate(kid)
        self.app = Starlette(
            routes=[
                Route("/.well-known/openid-configuration", self._discovery),
                Route("/jwks", self._jwks),
                Route("/token", self._token, methods=["POST"]),
            ]
        )

    def plugin(self, **options):
        return {"use": "oidc", "issuer": self.issuer, "audience": AUDIENCE, **options}

    def rotate(self, kid, algorithm="RS256"):
        """Publishes another key, and signs with it from now on."""
        self.kid, self.algorithm, self.key = kid, algorithm, private_key(kid, algorithm)
        self.published[kid] = public_jwk(self.key, algorithm, kid=kid, alg=algorithm, use="sig")

    def claims(self, person="ann", **claims):
        """A claim that is None is left out."""
        now = int(time.time())
        usual = {"iss": self.issuer, "aud": AUDIENCE, "sub": person, "iat": now, "exp": now + 600}
        return {k: v for k, v in (usual | self.people.get(person, {}) | claims).items() if v is not None}

    def token(self, person="ann", **claims):
        return jwt.encode(self.claims(person, **claims), self.key, self.algorithm, {"kid": self.kid})

    async def _discovery(self, request):
        urls = {"issuer": self.issuer, "jwks_uri": f"{self.issuer}/jwks", "token_endpoint": f"{self.issuer}/token"}
        return JSONResponse(urls | self.discovery)

    async def _jwks(self, request):
        self.fetches += 1
        if self.hold:
            await self.hold.wait()
        return self.response or JSONResponse({"keys": list(self.published.values())})

    async def _token(self, request):
        """OAuth's password grant, with any password."""
        person = dict(parse_qsl((await request.body()).decode())).get("username")
        if person not in self.people:
            return JSONResponse({"error": "invalid_grant"}, 400)
        token = self.token(person)
        return JSONResponse({"access_token": token, "id_token": token, "token_type": "Bearer", "expires_in": 600})


@contextlib.asynccontextmanager
async def identity_provider(people=None, kid="first", **uvicorn_options):
    provider = IdentityProvider(people or {}, kid)
    async with serve(provider.app, lifespan="off", **uvicorn_options) as provider.socket:
        provider.issuer = provider.socket.url
        yield provider
