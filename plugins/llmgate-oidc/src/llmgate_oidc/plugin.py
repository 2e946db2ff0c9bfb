"""The options and the hooks."""

import hashlib
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from cachetools import LRUCache
from msgspec import Meta

from llmgate import Call, Caller, ConfigError, Gateway, GatewayError, Seconds, checked, hookimpl
from llmgate_oidc.claims import ClaimMapping, Conditions, Rule, Text, make_caller
from llmgate_oidc.key_set import KeySet
from llmgate_oidc.provider import Provider, SigningKey
from llmgate_oidc.tokens import Verifier, looks_like_jwt

CACHED_TOKENS = 10_000


class Oidc:
    """Admits people by the tokens of one OpenID Connect provider."""

    @checked
    def __init__(
        self,
        issuer: Text,
        audience: Text | Annotated[list[Text], Meta(min_length=1)],
        jwks_url: Text | None = None,
        ca_file: Path | None = None,
        name_claim: Text = "sub",
        name_prefix: str | None = None,
        team_claim: Text | None = None,
        models_claim: Text | None = None,
        trust_email: bool = False,
        require: Conditions | None = None,
        rules: Sequence[Rule] = (),
        leeway: Annotated[float, Meta(ge=0, le=300)] = 10,
        refresh: Seconds = 300,
        cooldown: Annotated[float, Meta(gt=0, le=3600)] = 10,
        max_stale: Annotated[float, Meta(gt=0, le=365 * 86400)] = 3600,
        timeout: Annotated[float, Meta(gt=0, le=300)] = 5,
    ) -> None:
        if max_stale <= refresh:
            raise ConfigError("`max_stale` must be longer than `refresh`.")
        for index, rule in enumerate(rules):
            if rule.role == "admin" and not rule.when:
                raise ConfigError(f"rules[{index}] would make everyone an admin. Say who is one with `when`.")
            try:
                make_caller("", **rule.gives())
            except ValueError as error:
                raise ConfigError(f"rules[{index}]: {error}.") from None
        if name_prefix is None:
            name_prefix = "" if name_claim == "email" else f"{issuer}#"
        self._mapping = ClaimMapping(
            key_id=f"oidc:{issuer}",
            name_claim=name_claim,
            name_prefix=name_prefix,
            team_claim=team_claim,
            models_claim=models_claim,
            trust_email=trust_email,
            require=require or {},
            rules=rules,
        )
        self._verifier = Verifier(issuer, [audience] if isinstance(audience, str) else audience, leeway)
        self._provider = Provider(issuer, jwks_url, ca_file, timeout)
        self._times = {"refresh": refresh, "cooldown": cooldown, "max_stale": max_stale}
        self._key_set: KeySet | None = None
        # By a token's hash: its caller, when it expires, and the provider's keys at the time.
        self._verified: LRUCache[bytes, tuple[Caller, float, list[SigningKey]]] = LRUCache(CACHED_TOKENS)

    @hookimpl
    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._key_set = KeySet(self._provider, self._verifier.issuer, **self._times)
        try:
            async with self._key_set.running():
                yield
        finally:
            self._key_set = None

    @hookimpl
    def authenticate(self, call: Call) -> Caller | Awaitable[Caller | None] | None:
        tokens = [offered for offered in call.offered_keys() if looks_like_jwt(offered)]
        if not tokens or (key_set := self._key_set) is None:
            return None
        for token in tokens if key_set.trusted else ():
            if cached := self._verified.get(hashlib.sha256(token).digest()):
                caller, expires, keys = cached
                if keys is key_set.keys and time.time() < expires:
                    return caller
        return self._verify(tokens, key_set)

    @hookimpl
    def status(self) -> dict[str, Any]:
        keys = self._key_set.status() if self._key_set else {"available": False}
        return {"issuer": self._verifier.issuer, **keys, "cached_tokens": len(self._verified)}

    @hookimpl
    def check(self, gateway: Gateway) -> list[str]:
        mapping, warnings = self._mapping, []
        if not gateway.enforces_budgets and any(rule.monthly_budget is not None for rule in mapping.rules):
            warnings.append("no plugin enforces budgets, so people whose rule gives one are refused. List `ledger`.")
        if not mapping.name_prefix and mapping.name_claim != "email":
            warnings.append(
                f"with no `name_prefix`, a person whose {mapping.name_claim!r} is the name of an API key "
                "shares that key's files, responses and budget."
            )
        return warnings

    async def _verify(self, tokens: list[bytes], key_set: KeySet) -> Caller | None:
        refusal = None
        for token in dict.fromkeys(tokens):
            try:
                if claims := await self._verifier.claims(token, key_set):
                    caller, expires = self._mapping.caller(claims), int(claims["exp"]) + int(self._verifier.leeway)
                    self._verified[hashlib.sha256(token).digest()] = caller, expires, key_set.keys
                    return caller
            except GatewayError as error:
                refusal = refusal or error
        if refusal is not None:
            raise refusal
        return None
