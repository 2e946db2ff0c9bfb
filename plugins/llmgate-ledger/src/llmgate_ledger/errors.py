"""The error for a wrong value, whether a request, the command or the configuration gave it."""

from llmgate import GatewayError, invalid


def bad_field(field: str, problem: str) -> GatewayError:
    return invalid(f"`{field}` {problem}", field)
