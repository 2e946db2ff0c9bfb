"""How `batches` tells `deferred` that a line is cancelled for good, and will not be sent again after a restart."""

from llmgate import Gateway


def recalled_tasks(gateway: Gateway) -> set[str]:
    """The tasks of such lines, until their calls have ended."""
    tasks: set[str] = gateway.stores.kept.setdefault("batches.recalled", set())
    return tasks
