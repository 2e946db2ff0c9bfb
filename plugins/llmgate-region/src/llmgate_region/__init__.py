from llmgate import Backend, Call, hookimpl


class Region:
    """Keeps a caller's calls on backends with the caller's own tag."""

    def __init__(self, tag: str = "region") -> None:
        self.tag = tag

    @hookimpl
    def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        wanted = call.caller.tags.get(self.tag)
        return [backend for backend in backends if wanted in (None, backend.tags.get(self.tag))]
