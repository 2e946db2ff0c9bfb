"""Turns the listed servers into one spec for each replica."""

import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from llmgate import Backend, ConfigError, Pool
from llmgate_launch import environment
from llmgate_launch.options import Device, Server

_KEY_VARIABLES = ("LLAMA_API_KEY", "VLLM_API_KEY")


@dataclass(frozen=True, repr=False)
class Spec:
    """How to run one replica. `{device}` is filled in; `{port}` is chosen at each start."""

    name: str
    server: Server
    command: list[str]
    env: dict[str, str]
    devices: list[str]
    backend_options: dict[str, Any]

    @property
    def identity(self) -> str:
        """The same in every worker, and across a reload that needs no new process."""
        process = self.command, sorted(self.env.items()), self.server.inherit, self.server.cwd
        return digest(self.name, self.resources, process, self.server.url, self.stop_command)

    @property
    def stop_command(self) -> list[str]:
        words = [str(word) for word in self.server.stop_command]
        return [word.replace("{device}", ",".join(self.devices)) for word in words] if self.devices else words

    @property
    def fixed_port(self) -> int | None:
        """The port in its `url`, unless that is chosen at each start."""
        if "{port}" in self.server.url:
            return None
        address = urlsplit(self.server.url)
        return address.port or (443 if address.scheme == "https" else 80)

    def url(self, port: int) -> str:
        return self.server.url.replace("{port}", str(port))

    @property
    def resources(self) -> list[str]:
        """What its process has to itself. The name is one, so that a changed server waits for the old one's memory."""
        held = [("name", self.name), *(("device", device) for device in self.devices)]
        held += [("swap group", group) for group in sorted(set(self.server.swap_groups))]
        if self.fixed_port:
            host = (urlsplit(self.server.url).hostname or "").replace("localhost", "127.0.0.1")
            held.append(("address", f"{host}:{self.fixed_port}"))
        return [digest(*resource) for resource in held]

    def likely_kind(self, pool: Pool) -> str | None:
        """A server that is not running cannot say what it is, and its kind decides which routes may start it."""
        words = (re.split(r"[\\/]", word)[-1].partition(".")[0] for word in self.command[:4])  # After a runner.
        return next((name for word in words for name, kind in pool.kinds.items() if word in kind.programs), None)

    @property
    def secrets(self) -> list[str]:
        words = [*self.command, *self.stop_command]
        return environment.secrets(words, self._environment(0), self.backend_options.get("api_key"))

    @property
    def needs_key(self) -> bool:
        """Without one, web pages and the machine's other users could call the server past the gateway."""
        has_own = any(name in self._environment(0) for name in _KEY_VARIABLES)
        return not (has_own or "api_key" in self.backend_options or any("--api-key" in word for word in self.command))

    def with_key(self, key: str | None) -> "Spec":
        if key is None:
            return self
        env = self.env | dict.fromkeys(_KEY_VARIABLES, key)
        return replace(self, env=env, backend_options=self.backend_options | {"api_key": key})

    def backend(self, url: str, **options: Any) -> Backend:
        return Backend(url, name=self.name, models=self.server.models, **self.backend_options, **options)

    def invocation(self, directory: Path, port: int) -> dict[str, Any]:
        """The keywords for `Popen`, and `stop_args`. Raises `ConfigError` if a program or its folder is not there."""
        cwd, env = directory / (self.server.cwd or ""), self._environment(port)
        if not cwd.is_dir():
            raise ConfigError(f"server {self.name!r}: its cwd, {cwd}, is not a folder.")

        def resolved(command: list[str]) -> list[str]:
            program, *arguments = (word.replace("{port}", str(port)) for word in command)
            return [self._find(program, cwd, env.get("PATH")), *arguments]

        stop_args = resolved(self.stop_command) if self.stop_command else []
        return {"args": resolved(self.command), "stop_args": stop_args, "env": env, "cwd": str(cwd)}

    def _environment(self, port: int) -> dict[str, str]:
        own = {name: value.replace("{port}", str(port)) for name, value in self.env.items()}
        return environment.inherited(self.server.inherit) | own

    def _find(self, program: str, cwd: Path, search_path: str | None) -> str:
        if os.path.dirname(program):
            path = cwd / os.path.expanduser(program)
            found, problem = shutil.which(str(path)), f"{path} is not a program that can be run."
        else:
            found, problem = shutil.which(program, path=search_path), f"{program!r} is not on PATH. Give its path."
        if found is None:
            raise ConfigError(f"server {self.name!r}: {problem}")
        return os.path.abspath(found)


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:20]


def specs_for(servers: Sequence[Server]) -> list[Spec]:
    specs: dict[str, Spec] = {}
    taken = {server.name for server in servers}
    for index, server in enumerate(servers):
        try:
            name = server.name or next(name for name in _default_names(server) if name not in taken)
            taken.add(name)
            for spec in _replicas(name, server):
                _check(spec)
                if specs.setdefault(spec.name, spec) is not spec:
                    raise ConfigError(f"there are two replicas named {spec.name!r}.")
        except ConfigError as error:
            raise ConfigError(f"servers[{index}]: {str(error).removeprefix('Backend.')}") from None
    return list(specs.values())


def _default_names(server: Server) -> Iterator[str]:
    for model in server.models:
        yield model
        yield from (f"{model}-{number}" for number in itertools.count(2))
    yield ""


def _replicas(name: str, server: Server) -> Iterator[Spec]:
    if not server.devices:
        env = {key: str(value) for key, value in server.env.items()}
        yield Spec(name, server, _on_loopback([str(word) for word in server.command]), env, [], server.stated())
    for entry in server.devices:
        device = entry if isinstance(entry, Device) else Device(id=entry)
        parts = [part.strip() for part in str(device.id).split(",")]
        if not all(parts) or len(set(parts)) < len(parts):
            raise ConfigError(f'the device {device.id!r} should be one name, or different ones as in "0,1".')
        label = ",".join(parts)
        command = [str(word).replace("{device}", label) for word in (*server.command, *device.args)]
        env = {key: str(value).replace("{device}", label) for key, value in (server.env | device.env).items()}
        tags = {"tags": (server.tags or {}) | (device.tags or {})}
        yield Spec(
            f"{name}@{label}", server, _on_loopback(command), env, parts, server.stated() | device.stated() | tags
        )


def _on_loopback(command: list[str]) -> list[str]:
    """vLLM listens on every address unless it is told otherwise. A container's command comes later, and needs that."""
    is_vllm = any(re.fullmatch(r"vllm(\.exe|\.entrypoints\..+)?", os.path.basename(word)) for word in command[:3])
    has_host = any(word.partition("=")[0] == "--host" for word in command)
    return [*command, "--host", "127.0.0.1"] if is_vllm and not has_host else command


def _check(spec: Spec) -> None:
    """The messages quote no word of the command, which may hold a key."""
    words = [*spec.command, *spec.env.values()]
    if not spec.server.models:
        raise ConfigError("models is empty. A server that is not running cannot be asked for them.")
    if len(spec.stop_command) == 1 and re.match(r"[\w-]+\s", spec.stop_command[0]):
        raise ConfigError('no shell reads stop_command, so give each word by itself: ["docker", "stop", ...].')
    if len(spec.command) == 1 and re.search(r"\s(-|\{port\})", spec.command[0]):
        raise ConfigError('no shell reads the command, so give each word by itself: ["llama-server", "-m", ...].')
    if not re.match(r"https?://", spec.server.url):
        raise ConfigError("url must start with http:// or https://.")
    spec.backend(spec.url(1))
    if len(spec.server.devices) > 1 and (spec.fixed_port or spec.server.swap_groups):
        raise ConfigError("its replicas could not run at once with swap_groups, or with a fixed port in url.")
    if not spec.fixed_port and not any("{port}" in word for word in words):
        raise ConfigError('neither command nor env has "{port}", which tells the server where to listen.')
    words += spec.stop_command
    if any("{device}" in word for word in words):
        raise ConfigError('"{device}" needs a list of devices, as in devices = [0, 1].')
    if any("\0" in word for word in (*words, *spec.env)) or any(not key or "=" in key for key in spec.env):
        raise ConfigError("command and env can hold no NUL, and a variable needs a name with no '='.")
