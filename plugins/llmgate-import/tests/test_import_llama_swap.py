import itertools
import sys
from pathlib import Path

import psutil
import pytest

from llmgate import Gateway
from llmgate.testing import chat_body, loopback_client, serve

SERVER = Path(__file__).parents[2] / "llmgate-launch/tests/model_server.py"


async def test_an_imported_file_starts_swaps_and_stops_its_servers(imported, tmp_path):
    result = imported(f"""
        apiKeys: ["${{env.CLIENT}}"]
        macros:
          run: '"{sys.executable}" "{SERVER}" --port ${{PORT}} --device 0'
        models:
          chat:
            cmd: |
              # It's a comment.
              ${{run}} \\
                --model inner --api-key hush
            cmdStop: sh -c 'echo ${{MODEL_ID}} > stopped; kill ${{PID}}'
            useModelName: inner
            aliases: [gpt]
          coder:
            cmd: ${{run}} --model ${{MODEL_ID}}
            unlisted: true
    """)
    assert result.lost == set() and "hush" not in result.text
    async with serve(Gateway.from_toml(result.file)) as front, loopback_client(front.url, timeout=60) as client:

        async def ask(model):
            reply = await client.post("/v1/chat/completions", json=chat_body() | {"model": model})
            return reply.json()["choices"][0]["message"]["content"].split()

        assert (await client.get("/v1/models")).status_code == 401
        client.headers["x-api-key"] = "client"
        assert {model["id"] for model in (await client.get("/v1/models")).json()["data"]} == {"chat", "gpt"}
        said, _, pid = await ask("gpt")
        assert (said, (await ask("coder"))[0]) == ("inner", "coder")
        assert not psutil.pid_exists(int(pid))
    assert (tmp_path / "stopped").read_text() == "chat\n" and not (tmp_path / "clash").exists()


def test_a_models_settings_are_carried(imported):
    result = imported("""
        healthCheckTimeout: 5
        globalTTL: 300
        macros: {flash: on, heat: 0.5}
        hooks: {on_startup: {preload: [fast]}}
        models:
          3.10:
            cmd: server -fa ${flash} -m ${env.MODELS}/m.gguf
            proxy: http://127.0.0.1:9000
            checkEndpoint: /up
            concurrencyLimit: 2
            env: [CUDA_VISIBLE_DEVICES=1]
            aliases: [fast]
            filters:
              stripParams: "top_k, min_p"
              setParams: {temperature: "${heat}", a.b: off}
              setParamsByID: {"${MODEL_ID}:high": {reasoning_effort: high}}
        peers:
          far: {proxy: "https://far.example.com/api", apiKey: "${env.FAR}", models: [x, fast]}
    """)
    assert result.lost == set()
    assert result.servers["3.10"] == {
        "name": "3.10", "models": ["3.10"], "command": ["server", "-fa", "on", "-m", "${MODELS}/m.gguf"],
        "url": "http://127.0.0.1:9000", "env": {"CUDA_VISIBLE_DEVICES": "1"}, "ready_path": "/up",
        "idle_timeout": 300, "start_timeout": 15, "slots": 2,
    }  # fmt: skip
    assert result.plugins["params"]["models"] == {
        "3.10": {"overrides": {"temperature": 0.5, "a": {"b": "off"}}, "drop": ["top_k", "min_p"]},
        "3.10:high": {"overrides": {"reasoning_effort": "high"}},
    }
    assert result.backends["far"]["url"] == "https://far.example.com/api/v1"
    assert result.backends["far"]["models"] == {"far/x": "x", "far/fast": "fast", "x": "x"}


@pytest.mark.parametrize(
    "text, words",
    [
        (r"""run '{"a": 1}' "x \"y\" \$Z" a\ b "" #tag""", ["run", '{"a": 1}', 'x "y" $Z', "a b", "", "#tag"]),
        (r'C:\bin\run.exe -m "D:\my models\m.gguf"', [r"C:\bin\run.exe", "-m", r"D:\my models\m.gguf"]),
        ("run ${unknown} $${env.A} ${env.A}$", ["run", "${unknown}", "$a", "a$"]),
    ],
)
def test_a_command_is_split_into_the_same_words(imported, text, words):
    result = imported(f"models:\n  m:\n    cmd: |\n      {text} ${{PORT}}")
    assert result.filled["plugins"][0]["servers"][0]["command"] == [*words, "{port}"]


def test_no_secret_in_a_command_or_its_environment_is_printed(imported):
    result = imported("""
        apiKeys: [hush1]
        macros: {my_token: hush2}
        models:
          a:
            cmd: docker run -e HF_TOKEN=hush3 image ${my_token} --api-key=hush4 --hf-token hush5 --max-tokens 9 ${PORT}
            env: ["DB_PASSWORD=hush 6", "HTTPS_PROXY=http://me:hush7@proxy"]
          b:
            cmd: sh -c 'HF_TOKEN=hush8 run --api-key "hush 9" --port ${PORT}'
            cmdStop: "curl -H 'Authorization: Bearer hush10' localhost"
        peers: {p: {proxy: "http://p", apiKey: hush11, models: [x]}}
    """)
    assert "hush" not in result.text + result.report and len(result.variables) == 11
    assert result.servers["a"]["command"][-3:] == ["--max-tokens", "9", "{port}"]
    assert result.servers["b"]["api_key"] == "${LLMGATE_B_API_KEY}"


@pytest.mark.parametrize(
    "routing, together",
    [
        ("", ""),
        ("groups: {g: {swap: false, members: [a, b]}}", "ab"),
        ("groups: {g: {persistent: true, exclusive: false, members: [a, b]}}", "ac ad bc bd"),
        ("routing: {router: {settings: {groups: {g: {exclusive: false, members: [a]}}}}}", "ab ac ad"),
        ("matrix: {vars: {x: a}, sets: {one: x | b, two: '(+one) & c'}}", "ac bc"),
    ],
)
def test_models_take_turns_unless_llama_swap_could_run_them_together(imported, routing, together):
    result = imported(routing + "\nmodels:\n" + "".join(f"  {name}:\n    cmd: run ${{PORT}}\n" for name in "abcd"))
    groups = {name: set(server.get("swap_groups", ())) for name, server in result.servers.items()}
    assert [a + b for a, b in itertools.combinations("abcd", 2) if not groups[a] & groups[b]] == together.split()
    assert result.lost == set()


def test_a_model_that_cannot_run_is_listed(imported):
    result = imported("""
        models:
          quote: {cmd: "run ' ${PORT}"}
          no-port: {cmd: run}
          braces: {cmd: "run {device} ${PORT}"}
          fine: {cmd: "run ${PORT}", description: Fine}
    """)
    assert result.lost == {"models.quote", "models.no-port", "models.braces", "models.fine.description"}
    assert list(result.servers) == ["fine"]


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve m --api-key secret1 secret2 --port ${PORT}",
        'sh -c "llama-server --port ${PORT} --api-key secret1,secret2"',
        'docker run -p ${PORT}:80 -e "PASSWORD=secret1 secret2" image',
        "server --port ${PORT} --db postgresql://llm:2024/secret2@db:5432/l",
    ],
)
def test_no_part_of_a_secret_is_printed(imported, command):
    assert "secret2" not in imported(f"models:\n  m:\n    cmd: '{command}'").text
