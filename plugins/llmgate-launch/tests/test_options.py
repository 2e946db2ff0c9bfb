import os
import re
import tempfile
from pathlib import Path

import pytest
from llmgate_launch import Device, Launch, Server
from llmgate_launch.shared_state import SharedState
from llmgate_launch.spec import specs_for

from llmgate import ConfigError, Gateway

GOOD = {"models": ["m"], "command": ["sleep", "{port}"], "on_demand": True}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"command": "llama-server --port {port}"}, "command: expected a list"),
        ({"command": ["llama-server --port {port}"]}, "give each word by itself"),
        ({"command": []}, "command: expected a list of length >= 1"),
        ({"command": ["llama-server", "--port", "8080"]}, 'neither command nor env has "{port}"'),
        ({"command": ["x", "{port}", "a\0"]}, "no NUL"),
        ({"env": {"A=B": "c"}}, "no '='"),
        ({"env": {"GPU": "{device}"}}, "needs a list of devices"),
        ({"models": []}, "models is empty"),
        ({"devices": [0, "0"]}, "two replicas named 'm@0'"),
        ({"devices": ["0,0"]}, "should be one name"),
        ({"devices": [{"id": 0, "slot": 1}]}, "Did you mean 'slots'"),
        ({"idle_timout": 5}, "Did you mean 'idle_timeout'"),
        ({"idle_timeout": 0}, "idle_timeout: expected a number > 0"),
        ({"kind": "llama"}, "Did you mean"),
        ({"ready_path": "health"}, "ready_path"),
    ],
)
def test_a_mistake_is_named(change, cause):
    with pytest.raises(ConfigError, match=rf"servers\[0\].*{re.escape(cause)}"):
        Gateway(plugins=[{"use": "launch", "servers": [GOOD | change]}])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"command": ["no-such-program", "{port}"]}, "'no-such-program' is not on PATH"),
        ({"command": ["./llmgate.toml", "{port}"]}, "is not a program that can be run"),
        ({"cwd": "nowhere"}, "is not a folder"),
    ],
)
async def test_what_is_missing_is_a_warning_in_a_check_and_stops_a_start(site, change, cause):
    site.write(GOOD | change)
    gateway = Gateway.from_toml(site.file, open=True)
    [warning] = await gateway.check()
    assert cause in warning
    with pytest.raises(ConfigError, match=cause):
        await gateway.start()
    await gateway.stop()
    assert not list(Path(tempfile.gettempdir()).iterdir())


async def test_default_names_are_numbered_and_objects_serve_as_tables_do(site):
    servers = [GOOD, Server(**GOOD), GOOD | {"name": "m-2"}, Server(**GOOD, devices=[Device(id=0, slots=7)])]
    gateway = Gateway(plugins=[Launch(servers)], directory=site.folder, open=True)
    assert not list(Path(tempfile.gettempdir()).iterdir())
    async with gateway.lifespan():
        assert {b.name: b.slots for b in gateway.pool} == {"m": 1, "m-3": 1, "m-2": 1, "m-4@0": 7}


async def test_a_name_that_another_backend_has_is_refused(site):
    gateway = Gateway([{"name": "m", "app": print}], [Launch([GOOD])], directory=site.folder, open=True)
    with pytest.raises(ConfigError, match="already named 'm'"):
        await gateway.start()
    await gateway.stop()


@pytest.mark.parametrize("how", ["open to others", "a link"])
async def test_a_folder_that_is_not_private_is_refused(site, how):
    shared = SharedState(site.file)
    if how == "a link":
        site.folder.chmod(0o700)
        shared.folder.symlink_to(site.folder)
    else:
        shared.folder.mkdir()
        shared.folder.chmod(0o777)
    with pytest.raises(ConfigError, match="not this user's private folder"):
        await shared.join()
    assert not os.listdir(shared.folder)


def test_every_key_has_docs():
    manual = (Path(__file__).parents[3] / "docs/launch.md").read_text()
    assert [key for key in (*Server.__struct_fields__, *Device.__struct_fields__) if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    ("command", "added"),
    [
        ("/opt/bin/vllm serve m", True),
        ("uv run vllm serve m", True),
        ("python -m vllm.entrypoints.openai.api_server", True),
        ("vllm serve m --host=0.0.0.0", False),
        ("docker run image vllm serve m", False),
        ("llama-server -m vllm.gguf", False),
    ],
)
def test_vllm_is_kept_on_loopback_unless_its_command_names_a_host(command, added):
    words = [*command.split(), "--port", "{port}"]
    [spec] = specs_for([Server(models=["m"], command=words)])
    assert spec.command == words + ["--host", "127.0.0.1"] * added
