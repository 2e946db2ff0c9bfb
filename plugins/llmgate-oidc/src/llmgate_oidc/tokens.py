"""Checks a token's signature, issuer, audience and times."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jwt

from llmgate import GatewayError
from llmgate_oidc.key_set import KeySet
from llmgate_oidc.provider import KEY_TYPES, SigningKey

# PyJWT lets some odd values, such as an infinite `exp`, raise Python's own errors.
_MALFORMED = (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError)
_PROBLEMS = {
    jwt.ExpiredSignatureError: "has expired",
    jwt.ImmatureSignatureError: "is not valid yet",
    jwt.InvalidAudienceError: "is for another audience",
}


def looks_like_jwt(offered: bytes) -> bool:
    """In base64, a JSON object starts with one of these."""
    return offered.startswith((b"ey", b"ew")) and offered.count(b".") == 2


@dataclass(frozen=True)
class Verifier:
    issuer: str
    audience: Sequence[str]
    leeway: float

    async def claims(self, token: bytes, key_set: KeySet) -> dict[str, Any] | None:
        """None if it does not name this issuer, since another plugin may know it. Raises `GatewayError`."""
        try:
            unverified = jwt.decode_complete(token, options={"verify_signature": False})
        except _MALFORMED:
            return None
        if unverified["payload"].get("iss") != self.issuer:
            return None
        header = unverified["header"]
        algorithm, kid, kind = header.get("alg"), header.get("kid"), str(header.get("typ", "")).lower()
        if not isinstance(algorithm, str) or algorithm not in KEY_TYPES:
            raise _invalid(f"must be signed with one of {', '.join(KEY_TYPES)}")
        # A logout token has the same issuer and audience as an ID token.
        if kind.endswith("+jwt") and kind.removeprefix("application/") != "at+jwt":
            raise _invalid("is neither an access token nor an ID token")
        if key_set.trusted:
            if claims := self._signed_by(key_set.keys, token, algorithm, kid):
                return claims
            if kid is not None and any(key.jwk.get("kid") == kid for key in key_set.keys):
                raise _invalid("has a wrong signature")
        await key_set.refetch()
        if claims := self._signed_by(key_set.keys, token, algorithm, kid):
            return claims
        raise _invalid("is not signed by any of the provider's keys")

    def _signed_by(
        self, keys: Sequence[SigningKey], token: bytes, algorithm: str, kid: str | None
    ) -> dict[str, Any] | None:
        for key in keys:
            if kid in (None, key.jwk.get("kid")) and key.fits(algorithm):
                try:
                    return jwt.decode(
                        token,
                        key.public,
                        algorithms=[algorithm],
                        issuer=self.issuer,
                        audience=self.audience,
                        leeway=self.leeway,
                        options={"require": ["exp", "iss", "aud"]},
                    )
                except (jwt.InvalidSignatureError, jwt.InvalidKeyError):
                    continue
                except jwt.MissingRequiredClaimError as error:
                    raise _invalid(f"has no claim {error.claim!r}") from None
                except _MALFORMED as error:
                    problem = next((words for kind, words in _PROBLEMS.items() if isinstance(error, kind)), None)
                    raise _invalid(problem or "has a malformed claim") from None
        return None


def _invalid(problem: str) -> GatewayError:
    headers = {"www-authenticate": 'Bearer error="invalid_token"'}
    return GatewayError(401, f"The token {problem}.", code="invalid_token", headers=headers)
