"""Admits people by the tokens of an OpenID Connect provider."""

from llmgate_oidc.claims import Rule
from llmgate_oidc.plugin import Oidc

__all__ = ["Oidc", "Rule"]
