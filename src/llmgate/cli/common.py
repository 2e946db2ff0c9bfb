"""What several commands share: finding the configuration, and describing a gateway."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from llmgate import Backend, ConfigError, Gateway, State, printable

Run = Callable[[Namespace], int | None]
DEFAULT_CONFIG = Path("llmgate.toml")


def add_source(parser: ArgumentParser) -> None:
    parser.add_argument("urls", nargs="*", metavar="URL", help="a model server; with these, no file is needed")
    parser.add_argument("--config", "-c", type=Path, help=f"the configuration (default: {DEFAULT_CONFIG})")


def config_path(options: Namespace) -> Path | None:
    if options.config is None and not options.urls:
        if not DEFAULT_CONFIG.exists():
            raise ConfigError(
                f"there is no {DEFAULT_CONFIG} here. Give a server's URL, as in `llmgate serve localhost:8080`, "
                "write a file with `llmgate init`, or try `llmgate demo`."
            )
        return DEFAULT_CONFIG
    if files := [url for url in options.urls if url.endswith(".toml")]:
        raise ConfigError(f"{files[0]} is not a URL. Give a file as --config {files[0]}.")
    path: Path | None = options.config
    return path


def load_gateway(options: Namespace, **settings: Any) -> Gateway:
    if (path := config_path(options)) is None:
        return Gateway(options.urls, **settings)
    return Gateway.from_toml(path, backends=options.urls, **settings)


def describe(gateway: Gateway, *, probed: bool) -> Iterator[str]:
    yield "Backends"
    width = max((len(backend.name) for backend in gateway.pool), default=0)
    for backend in gateway.pool:
        yield printable(f"  {backend.name:{width}}  {backend.describe()['url']}  {'; '.join(_facts(backend, probed))}")
    if not gateway.pool:
        yield "  none yet: add [[backends]] to the file or give a URL, unless a plugin adds them at the start"
    yield "Chain"
    for hook, names in gateway.chain.items():
        if names:
            yield f"  {hook:12}  {' > '.join(names)}"
        elif hook == "authenticate":
            yield f"  {hook:12}  none: callers are anonymous"


def _facts(backend: Backend, probed: bool) -> Iterator[str]:
    if probed and (backend.state is not State.READY or backend.note):
        yield f"{backend.state}: {backend.note}" if backend.note else backend.state
        if not backend.models_known:
            return
    if backend.kind:
        yield backend.kind
    names = list(backend.models)
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    yield f"models: {', '.join(names[:5]) or 'none'}{more}" if backend.models_known else "models: asked at start"
    if backend.on_demand:
        yield f"{backend.slots or max(backend.model_slots.values(), default=1)} slot(s) for each model"
    elif backend.slots:
        yield f"{backend.slots} slot{'s' * (backend.slots > 1)}"
    else:
        yield "no slot limit (set `slots` to queue here)" if probed else "slots: asked at start"
    if backend.context:
        yield f"context {backend.context}"
    if backend.overflow_after is not None:
        yield f"overflow after {backend.overflow_after:g} s"
