"""The error for a wrong value, whether a request, the command or the configuration gave it."""

from llmgate import GatewayError


def bad_field(field: str, problem: str) -> GatewayError:
    return GatewayError(400, f"`{field}` {problem}", code="invalid_request", param=field)
