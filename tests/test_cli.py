import asyncio
import contextlib
import json
import re
import shlex
import signal
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import jsonschema
import psutil
import pytest

from benchmarks.processes import free_port
from llmgate import Gateway, __version__
from llmgate.cli import main
from llmgate.testing import DEFAULT_ANSWER, Answer, SimulatedServer, chat_body, loopback_client, rig, serve, until
from tests.support import LLMGATE, SSE_HEAD, chunked, chunks_of, delta, raw_server, serving, text_of
from tests.support import run_command as run


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def test_version_and_help():
    assert await run("--version") == (0, f"llmgate {__version__}\n")
    assert "keygen" in (await run())[1]
    assert await run("sevre") == (2, "llmgate: there is no command 'sevre'. Did you mean 'serve'?\n")


async def test_init_writes_a_file_that_checks_with_every_example_turned_on(tmp_path, monkeypatch):
    assert (await run("init"))[0] == 0
    assert (await run("init"))[0] == 2
    assert (await run("check"))[0] == 0
    path = tmp_path / "llmgate.toml"
    path.write_text(re.sub(r"(?m)^# (?=\[\[|\w+ = )", "", path.read_text()))
    assert "HOSTED_KEY is not set" in (await run("check"))[1]
    monkeypatch.setenv("HOSTED_KEY", "sk-hosted")
    monkeypatch.setenv("WEB_KEY", "sk-web")
    status, said = await run("check")
    assert status == 0
    assert "authenticate  auth" in said
    assert "sk-" not in said


async def test_check_contacts_backends_only_with_probe():
    contacts = []

    async def counting(scope, receive, send):
        contacts.append(scope["path"])
        await SimulatedServer(slots=3)(scope, receive, send)

    async with serve(counting, lifespan="off") as served:
        assert ((await run("check", served.url))[0], contacts) == (0, [])
        status, said = await run("check", "--probe", served.url, f"127.0.0.1:{free_port()}")
    assert status == 1
    assert "llama.cpp; models: sim; 3 slots" in said
    assert "Not ready: backend-2." in said


async def test_keygen_prints_a_key_and_the_lines_that_admit_it(tmp_path):
    _, said = await run("keygen", 'o"dd', "--admin")
    key, lines = re.search(r"lg-\S+", said)[0], said[said.index("[[plugins]]") :]
    (tmp_path / "llmgate.toml").write_text(lines)
    async with serve(Gateway.from_toml("llmgate.toml")) as served, loopback_client(served.url) as client:
        assert (await client.get("/metrics", headers={"x-api-key": key})).status_code == 200
    assert key not in lines


async def test_names_that_the_terminal_cannot_show_are_escaped(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (tmp_path / "llmgate.toml").write_text('backends = [{ url = "x", name = "gpü\\u001b[2J" }]', encoding="utf-8")
    assert r"gp\xfc\x1b[2J" in (await run("check"))[1]


async def test_plugins_lists_hooks_and_options():
    _, said = await run("plugins")
    assert re.search(r"region  \(llmgate-region .*\n.*\n  hooks:   route\n  options: tag = \"region\"", said)
    assert re.search(r"heartbeat .*on by default", said)


def test_a_distribution_adds_a_command(monkeypatch, capsys):
    from llmgate.hooks import loader

    point = EntryPoint("mint", "llmgate.cli.generate:keygen", "llmgate.commands")
    monkeypatch.setattr(loader, "entry_points", lambda group: [point])
    assert main(["mint"]) == 0
    assert "sha256:" in capsys.readouterr().out


async def test_serve_says_what_to_do_when_it_cannot():
    assert "llmgate init" in (await run("serve"))[1]
    assert "--config my.toml" in (await run("serve", "my.toml"))[1]
    assert "absent.toml: cannot be read" in (await run("serve", "--config", "absent.toml"))[1]
    status, said = await run("serve", f"127.0.0.1:{free_port()}", "--host", "0.0.0.0")
    assert status == 2
    assert "--open" in said
    async with serve(SimulatedServer(), lifespan="off") as taken:
        assert "cannot listen on" in (await run("serve", taken.url, "--port", str(taken.port)))[1]


async def test_the_demo_says_it_is_simulated_and_its_curl_line_works():
    async with serving(*LLMGATE, "demo") as demo:
        assert "its answers are simulated" in demo.banner
        curl = shlex.split(re.search(r"curl .*", demo.banner)[0])
        async with loopback_client() as client:
            assert text_of((await client.post(curl[2], content=curl[4])).content) == DEFAULT_ANSWER


@pytest.mark.skipif(sys.platform == "win32", reason="needs Unix signals")
async def test_serve_prints_what_it_learned_checks_host_and_drains_on_sigterm():
    finishes, server = asyncio.Event(), SimulatedServer(kind="vllm")
    server.script(Answer(after=1, hold=finishes), Answer(after=1, hold=asyncio.Event()))
    async with contextlib.AsyncExitStack() as stack:
        backend = await stack.enter_async_context(serve(server, lifespan="off"))
        gateway = await stack.enter_async_context(serving(*LLMGATE, "serve", backend.url, "--drain", "1.5"))
        client = await stack.enter_async_context(loopback_client(gateway.url))
        assert "vllm; models: sim; no slot limit" in gateway.banner
        assert "heartbeat > fanout > followups > failover" in gateway.banner
        assert (await client.get("/v1/models", headers={"host": "rebound.example:4000"})).status_code == 403

        calls = []
        for _ in range(2):
            calls.append(asyncio.create_task(client.post("/v1/chat/completions", json=chat_body(stream=True))))
            await until(lambda: server.active == len(calls))
        gateway.process.send_signal(signal.SIGTERM)
        await gateway.process.stderr.readuntil(b"Stopping")
        finishes.set()
        in_time, too_late = await asyncio.gather(*calls)
        assert text_of(in_time.content) == DEFAULT_ANSWER
        assert chunks_of(too_late.content)[-1]["error"]["code"] == "shutting_down"
        out, err = await gateway.process.communicate()
        assert gateway.process.returncode == 0
        assert out.count(b"/v1/chat/completions") == 2
        assert b"Traceback" not in err


async def test_explain_shows_each_step_and_contacts_nothing(tmp_path):
    contacts = []

    async def counting(scope, receive, send):
        contacts.append(scope["method"])
        await SimulatedServer(["qwen3"])(scope, receive, send)

    async with serve(counting, lifespan="off") as served:
        (tmp_path / "llmgate.toml").write_text(
            f"""
            backends = [
                {{ name = "gpu-a", url = "{served.url}" }},
                {{ name = "gpu-b", url = "{served.url}", tags.site = "x" }},
            ]
            [[plugins]]
            use = "auth"
            keys = [{{ name = "web", key = "1" }}, {{ name = "other", key = "2", models = [] }}]
            [[plugins]]
            use = "prefix"
            rules = [{{ match = "local/", tags.site = "x" }}]
            """
        )
        status, said = await run("explain", "--model", "local/qwen3", "--caller", "web")
        manual = (Path(__file__).parent.parent / "docs/commands.md").read_text()
        assert status == 0
        assert contacts == []
        assert said.partition("\n\n")[2] in manual
        assert "--caller: other, web" in (await run("explain", "--model", "qwen3"))[1]
        assert (await run("explain", "--model", "qwen3", "--caller", "other"))[0] == 1

        (tmp_path / "request.json").write_text('{"model": "qwen"}', encoding="utf-16")
        status, said = await run("explain", "--request", "request.json", "--caller", "web", "--probe")
        assert status == 1
        assert "Did you mean 'qwen3'" in said
        assert set(contacts) == {"GET"}


@pytest.mark.parametrize("name", ["../up", "9lives", "vote", "existing"])
def test_new_plugin_refuses_a_name_that_cannot_work(name, tmp_path):
    (tmp_path / "llmgate-existing").mkdir()
    assert main(["new-plugin", name]) == 2
    assert [path.name for path in tmp_path.rglob("*")] == ["llmgate-existing"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs Unix signals")
@pytest.mark.parametrize("flags", [[], ["--watch"]])
async def test_a_reload_under_load_loses_nothing_and_a_bad_file_changes_nothing(tmp_path, flags):
    servers, statuses, stop = [SimulatedServer(slots=2, decode_rate=500) for _ in range(2)], [], asyncio.Event()
    async with contextlib.AsyncExitStack() as stack:
        old, new = [(await stack.enter_async_context(serve(server, lifespan="off"))).url for server in servers]
        (path := tmp_path / "llmgate.toml").write_text(f'backends = ["{old}"]')
        gateway = await stack.enter_async_context(serving(*LLMGATE, "serve", *flags))
        client = await stack.enter_async_context(loopback_client(gateway.url))

        async def keep_calling():
            while not stop.is_set():
                statuses.append((await client.post("/v1/chat/completions", json=chat_body())).status_code)

        async def change(text, logged):
            path.write_text(f'{text}\n[[plugins]]\nuse = "log"\nenabled = false')
            if not flags:
                gateway.process.send_signal(signal.SIGHUP)
            await gateway.process.stderr.readuntil(logged)

        load = asyncio.gather(*(keep_calling() for _ in range(8)))
        await until(lambda: statuses)
        await change("backend = 1", b"Did you mean 'backends'? The old configuration stays.")
        await change(f'backends = ["{new}"]', b"Reloaded")
        await until(lambda: len(servers[1].requests) > 8 and not servers[0].active)
        stop.set()
        await load
    assert (set(statuses), [server.peak for server in servers]) == ({200}, [2, 2])


async def test_several_workers_are_refused_with_nothing_to_share_their_counts():
    status, said = await run("serve", f"127.0.0.1:{free_port()}", "--workers", "4")
    assert status == 2
    assert "each of 4 workers would count slots" in said
    assert "redis" in said


@pytest.mark.skipif(sys.platform == "win32", reason="needs Unix signals")
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
async def test_a_dead_worker_is_replaced_and_none_outlives_the_first_process(tmp_path, ending):
    (tmp_path / "own.py").write_text(
        "import llmgate\nclass Shared:\n shares_state = True\n @llmgate.hookimpl\n def status(self): return {}"
    )
    (tmp_path / "llmgate.toml").write_text('plugins = ["own:Shared"]')
    async with serving(*LLMGATE, "serve", "--workers", "2") as gateway, loopback_client(gateway.url) as client:

        async def workers(count, but=None):
            seen = set()
            while len(seen - {but}) < count:
                seen.add((await client.get("/admin/status", headers={"connection": "close"})).json()["worker"])
            return [psutil.Process(pid) for pid in seen]

        victim, _ = await workers(2)
        victim.kill()
        await gateway.process.stderr.readuntil(b"Starting another")
        living = await workers(2, but=victim.pid)
        gateway.process.send_signal(ending)
        _, said = await gateway.process.communicate()
    await until(lambda: all(not worker.is_running() or worker.status() == "zombie" for worker in living))
    assert gateway.process.returncode == (-9 if ending == signal.SIGKILL else 0)
    assert b"Traceback" not in said


async def test_status_prints_the_pages_data_with_names_as_text(monkeypatch):
    keys = {"use": "auth", "keys": [{"name": "o\x1b[2Jps", "key": "sk-admin", "admin": True}]}
    async with rig(plugins=[keys]) as test:
        await test.chat(headers={"x-api-key": "sk-admin"})
        assert "LLMGATE_KEY" in (await run("status", test.url))[1]
        monkeypatch.setenv("LLMGATE_KEY", "sk-admin")
        status, said = await run("status", f"{test.url}/v1/")
        data = json.loads((await run("status", f"{test.url}/status", "--json"))[1])
        assert data["calls"][0]["reason"] == "ranked first"
    assert status == 0
    assert "\x1b" not in said
    assert all(
        part in said for part in ("0 of 4 slots", r"o\x1b[2Jps", "was answered", "1 calls, 0 failed", "Plugin slots")
    )
    assert "no gateway answers" in (await run("status", test.url))[1]


@pytest.mark.parametrize(
    "text",
    [
        "backend = []",
        'backends = [{ url = "x", slots = 0 }]',
        'backends = [{ url = "x", kind = "llama" }]',
        'plugins = ["regoin"]',
        'plugins = [{ use = "region", tga = "x" }]',
        'plugins = [{ use = "auth" }]',
        'plugins = [{ use = "auth", keys = [{ name = "a", key = "b", admn = true }] }]',
        'limits.nesting = "deep"',
    ],
)
def test_the_schema_refuses_mistakes(text, capsys):
    assert main(["schema"]) == 0
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(tomllib.loads(text), json.loads(capsys.readouterr().out))


async def test_under_serve_a_slow_client_still_holds_back_a_stream_of_small_events():
    event, written, blocked = chunked(delta("x" * 4000)), 0, asyncio.Event()

    async def handle(wire):
        nonlocal written
        await wire.request()
        await wire.send(SSE_HEAD)
        while written < 16_000 and not blocked.is_set():
            written += 1
            try:
                await asyncio.wait_for(wire.send(event), 1)
            except TimeoutError:
                blocked.set()
        await wire.send(chunked(delta("", "stop")), chunked(b""))

    async with raw_server(handle) as url:
        Path("llmgate.toml").write_text(
            f'backends = [{{ url = "{url}", models = ["sim"] }}]\nplugins = [{{ use = "health", enabled = false }}]'
        )
        async with serving(*LLMGATE, "serve") as gateway, loopback_client(gateway.url) as client:
            async with client.stream("POST", "/v1/chat/completions", json=chat_body(stream=True)) as reply:
                await asyncio.wait_for(blocked.wait(), 60)
                assert len(text_of(await reply.aread())) == written * 4000
