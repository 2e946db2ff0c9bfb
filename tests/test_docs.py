"""Runs the examples in the docs, and checks that the docs name all that a user can touch."""

import argparse
import asyncio
import inspect
import json
import re
import runpy
import shlex
import sqlite3
import subprocess
import sys
import tomllib
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest

import llmgate
import llmgate.protocol
import llmgate.testing
from llmgate import Backend, Gateway, Limits, cli
from llmgate.config.settings import Settings, Timeouts
from llmgate.config.validation import parameters
from llmgate.hooks.loader import Installed
from llmgate.hooks.specs import HOOKS
from llmgate.routes import MODEL_ROUTES
from llmgate.testing import (
    DEFAULT_ANSWER,
    Answer,
    SimulatedServer,
    chat_body,
    check_plugin,
    loopback_client,
    rig,
    serve,
)
from tests.support import configure_django, text_of

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("plugins/*/README.md"))]
FENCE = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
MANUAL = "".join(page.read_text() for page in PAGES)
ADDED = Installed("llmgate.commands")
COMMANDS = cli.COMMANDS | {name: ADDED.load(name) for name in ADDED.points}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in set(re.findall(r"\$\{(\w+_(?:KEY|TOKEN))", MANUAL)):
        monkeypatch.setenv(name, name.lower())


def blocks(page, language):
    return [(title, code) for kind, title, code in FENCE.findall(page.read_text()) if kind == language]


def every(language):
    # tests/clients, and each distribution's own tests, run the Python on their pages.
    elsewhere = {"clients", *(path.name.removeprefix("llmgate-") for path in ROOT.glob("plugins/*"))}
    pages = [page for page in PAGES if language != "python" or page.stem not in elsewhere]
    return [pytest.param(page, *block, id=page.name) for page in pages for block in blocks(page, language)]


def write_files_of(page):
    for _, title, code in FENCE.findall(page.read_text()):
        if title:
            Path(title).write_text(code)


@pytest.mark.parametrize(("page", "title", "code"), every("toml"))
def test_toml_examples_load_and_fit_the_schema(page, title, code, capsys):
    cli.main(["schema"])
    jsonschema.validate(tomllib.loads(code), json.loads(capsys.readouterr().out))
    write_files_of(page)
    Path("example.toml").write_text(code)
    assert Gateway.from_toml("example.toml").providers("admit") == ["slots"]


@pytest.mark.parametrize(("page", "title", "code"), every("sh"))
def test_command_lines_name_real_commands_flags_and_scripts(page, title, code):
    for words in filter(None, (shlex.split(line, comments=True) for line in code.splitlines())):
        if words[0] == "llmgate":
            COMMANDS[words[1]](parser := argparse.ArgumentParser())
            assert parser.parse_known_args(words[2 : words.index(">") if ">" in words else None])[1] == []
        elif words[0].startswith("scripts/"):
            assert (ROOT / words[0]).exists()
        elif "-m" in words:
            path = ROOT / words[words.index("-m") + 1].replace(".", "/")
            assert path.is_dir() or path.with_suffix(".py").exists()


def test_the_unit_and_the_container_file_run_real_commands():
    page = (ROOT / "docs/deployment.md").read_text()
    lines = [shlex.split(line) for line in re.findall(r"bin/llmgate (.*)", page)]
    lines.append(json.loads(re.search(r"(?m)^CMD (.*)", page)[1])[1:])
    for name, *arguments in lines:
        COMMANDS[name](parser := argparse.ArgumentParser())
        assert parser.parse_args(arguments).config.name == "llmgate.toml"
    assert len(lines) == 3


@pytest.mark.parametrize(("page", "title", "code"), every("python"))
async def test_python_examples_run(page, title, code, capsys):
    write_files_of(page)
    if title.startswith("test_"):
        done = subprocess.run([sys.executable, "-m", "pytest", "-q", title], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
        return
    if "django" in code:
        configure_django()
    async with rig(SimulatedServer(["qwen3"])) as test:
        Path("llmgate.toml").write_text(f'backends = ["{test.sockets[0].url}"]')
        Path("example.py").write_text(code.replace("http://127.0.0.1:4000", test.url))
        names = await asyncio.to_thread(runpy.run_path, "example.py")
        made = [value for value in names.values() if getattr(value, "__module__", None) == "<run_path>"]
        if "client" in names:
            names["client"].close()
            assert capsys.readouterr().out.strip() == DEFAULT_ANSWER
        elif "app" in names:
            async with serve(names["app"]) as host, loopback_client(host.url) as client:
                reply = await client.post("/llm/v1/chat/completions", json=chat_body(model="qwen3"))
            assert reply.status_code == (401 if "Login" in names else 200)
            if "gateway" in names:
                await names["gateway"].stop()
        elif "summarise" in names:
            assert await names["summarise"](test.gateway, "a text") == DEFAULT_ANSWER
        elif "hello" in names:
            names["hello"](parser := argparse.ArgumentParser())(parser.parse_args(["Ada"]))
            assert capsys.readouterr().out == "Hello, Ada\n"
        elif not made:
            assert "vote" in names["gateway"].providers("handle")
    for plugin in filter(inspect.isclass, [] if "app" in names else made):
        await exercise(plugin())


def recipes(page="cookbook"):
    names = {}
    for _, code in blocks(ROOT / f"docs/{page}.md", "python"):
        exec(code, names)
    return SimpleNamespace(**names)


async def test_the_canary_gets_its_share():
    async with rig(
        SimulatedServer(), (SimulatedServer(), {"tags": {"release": "canary"}}), plugins=[recipes().Canary(25)]
    ) as test:
        likely = [(await test.gateway.explain("/v1/chat/completions", chat_body()))[-1][1] for _ in range(1000)]
    assert 150 < likely.count("b") < 350


async def test_redaction_the_cache_and_the_usage_table():
    book = recipes()
    async with rig(plugins=[book.Redact(), book.Cache(), book.UsageTable()]) as test:
        first, second = [await test.chat("Write to ada@example.com.", temperature=0) for _ in range(2)]
        assert (second.headers["x-cache"], second.json()) == ("hit", first.json())
        assert [request.json["messages"][0]["content"] for request in test.servers[0].requests] == ["Write to [email]."]
    with closing(sqlite3.connect("usage.db")) as database:
        assert database.execute("select output from usage order by at").fetchall() == [(9,), (0,)]


async def test_the_recipe_for_a_vote_spreads_its_ballots_and_outvotes_one():
    servers = [SimulatedServer(answer=text) for text in ("Lyon.", "Paris.", "Paris.")]
    async with rig(*servers, plugins=[recipes().BestOfThree()]) as test:
        assert text_of((await test.chat(stream=True)).content) == "Paris."
        assert [len(server.requests) for server in servers] == [1, 1, 1]


async def test_the_example_of_admit_serves_votes_and_fan_out_without_overfilling():
    servers = [SimulatedServer(slots=1, answer=Answer(delay=0.01)) for _ in range(3)]
    async with rig(*servers, plugins=[recipes("hooks").FirstFree(), {"use": "vote", "wait": "all"}]) as test:
        replies = await asyncio.gather(*(test.chat(**fields) for fields in [{"redundancy": 3}, {"n": 4}, {}] * 3))
        assert [reply.status_code for reply in replies] == [200] * 9
        assert replies[0].headers["x-llmgate-vote-backends"] == "3"
        assert [server.peak for server in servers] == [1, 1, 1]


def test_recipes_are_short_and_pass_strict_mypy():
    for number, (_, code) in enumerate(blocks(ROOT / "docs/cookbook.md", "python")):
        assert len(code.splitlines()) < 40
        Path(f"recipe_{number}.py").write_text(code)
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", ROOT / ".mypy_cache/recipes", "."]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


async def exercise(plugin):
    await check_plugin(plugin)
    name, history = type(plugin).__name__, [{"role": "user", "content": "word " * 30}] * 2
    async with rig(SimulatedServer(context=50), plugins=[plugin]) as test:
        text = text_of((await test.chat(stream=True)).content)
        assert text == (DEFAULT_ANSWER.upper() if name == "Shout" else DEFAULT_ANSWER)
        assert (await test.chat(messages=history)).status_code == (200 if name == "ShorterOnOverflow" else 400)
        assert [(await test.client.get(path)).status_code for path in ("/whoami", "/backends")] == [
            200 if name == "Extras" else 404
        ] * 2


def page_of_plugin(name):
    """A distribution has one page. The table of built-in plugins links to each one's page."""
    if (distribution := Installed().points[name][0].dist.name) != "llmgate-asgi":
        own = ROOT / "docs" / f"{distribution.removeprefix('llmgate-')}.md"
        return own if own.exists() else ROOT / "plugins" / distribution / "README.md"
    link = re.search(rf"(?m)^\| \[`{name}`\]\(([\w.-]*)", (ROOT / "docs/plugins.md").read_text())
    return ROOT / "docs" / (link[1] or "plugins.md")


def names_by_page():
    """Everything that a user can touch, apart from the Python API, which has its own test."""
    installed, docs, names = Installed(), ROOT / "docs", defaultdict(set)
    names[docs / "configuration.md"] |= {
        key for kind in (Backend, Settings, Limits, Timeouts) for key in parameters(kind)
    }
    names[docs / "testing.md"] |= {*parameters(SimulatedServer), *llmgate.testing.__all__}
    names[docs / "hooks.md"] |= set(HOOKS)
    names[docs / "http.md"] |= {route.path for route in MODEL_ROUTES}
    for name in installed.points:
        names[page_of_plugin(name)] |= {name, *parameters(installed.load(name))}
    for param in every("toml"):
        page, _, code = param.values
        write_files_of(page)
        Path("example.toml").write_text(code)
        for plugin in Gateway.from_toml("example.toml").plugins:
            for route in plugin.instance.endpoints() if hasattr(plugin.instance, "endpoints") else []:
                own = page_of_plugin(plugin.name) if plugin.name in installed.points else page
                names[own].add(re.sub(r":\w+}", "}", getattr(route, "route", route).path))
    for name, command in COMMANDS.items():
        command(parser := argparse.ArgumentParser(add_help=False))
        page = ADDED.points[name][0].dist.name.removeprefix("llmgate-") if name in ADDED.points else "commands"
        names[docs / f"{page}.md"] |= {f"llmgate {name}", *re.findall(r"--[\w-]+", parser.format_help())}
    for source, page in [(ROOT / "src", "http"), *((p / "src", p.name[8:]) for p in ROOT.glob("plugins/*"))]:
        code = "".join(path.read_text() for path in source.rglob("*.py"))
        names[docs / f"{page}.md"] |= set(re.findall(r'\bcode="(\w+)"', code))
    return names


def test_every_hook_option_route_command_and_error_code_is_on_its_own_page():
    missing = [
        (page.name, name)
        for page, names in names_by_page().items()
        for name in sorted(names)
        if not re.search(rf"`[^`\n]*(?<![\w/-]){re.escape(name)}(?![\w-])[^`\n]*`", page.read_text())
    ]
    assert missing == []
