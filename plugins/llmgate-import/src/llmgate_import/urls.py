"""What llmgate makes of a backend's URL."""

from llmgate import Backend, ConfigError
from llmgate_import.variables import has_variable


def problem(url: str) -> str:
    """Why llmgate would refuse it, if it would. One with a variable can be judged only once that is set."""
    try:
        if not has_variable(url):
            Backend(url)
    except ConfigError:
        return "Its URL is not a valid http:// or https:// address."
    return ""


def with_path(url: str, path: str) -> str:
    base, mark, query = url.partition("?")
    return base.rstrip("/") + path + mark + query
