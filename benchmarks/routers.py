"""llmgate and its peers, as processes in front of given backends. Each peer has an environment of its own."""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.processes import CACHE, Process, free_port, running

PEERS = {"vllm-router": "vllm-router==0.1.17", "litellm": "litellm[proxy]==1.108.22"}
ROUTERS = ("llmgate", "nginx", "vllm-router", "litellm")
KEY = "sk-benchmark-0123456789abcdef0123456789abcdef"
AUTHORIZATION = {"authorization": f"Bearer {KEY}"}


def peer_program(name: str) -> Path:
    home = CACHE / "peers" / name
    if not (home / "bin" / name).exists():
        uv = [sys.executable, "-m", "uv"]
        subprocess.run([*uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, home], check=True)
        subprocess.run([*uv, "pip", "install", "--quiet", "--python", home, PEERS[name]], check=True)
    return home / "bin" / name


def llmgate_config(urls: Sequence[str], backend: str = "", plugins: str = "", keys: int = 1) -> str:
    """Every default plugin, and `auth`."""
    callers = ", ".join(f'{{ name = "caller-{n}", key = "{KEY}{n or ""}" }}' for n in range(keys))
    backends = "".join(f'[[backends]]\nurl = "{url}"\n{backend}\n' for url in urls)
    return f'{backends}[[plugins]]\nuse = "auth"\nkeys = [{callers}]\n{plugins}'


def nginx_config(folder: Path, port: int, urls: Sequence[str], balance: str = "", read_timeout: int = 600) -> str:
    servers = "".join(f"server {url.removeprefix('http://')};" for url in urls)
    temporary = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    return f"""
        daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{ worker_connections 16384; }}
        http {{
            access_log off; {temporary} client_max_body_size 64m; client_body_buffer_size 8m;
            keepalive_requests 1000000;
            upstream pool {{ {balance} {servers} keepalive 512; keepalive_timeout 4s; keepalive_requests 1000000; }}
            server {{
                listen 127.0.0.1:{port} backlog=8192;
                location / {{
                    proxy_pass http://pool; proxy_http_version 1.1; proxy_set_header Connection "";
                    proxy_buffering off; proxy_read_timeout {read_timeout}s;
                }}
            }}
        }}"""


@contextlib.contextmanager
def router(
    name: str,
    urls: Sequence[str],
    model: str,
    *,
    smart: bool,
    core: int | None = None,
    config: str | None = None,
    source: Path | None = None,
) -> Iterator[Process]:
    """With `smart`, a peer gets its best routing policy; without, its cheapest. It may not be ready yet."""
    port, env = free_port(), {"PYTHONPATH": str(source)} if source else {}
    address = ["--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config")
        command: list[str | Path]
        if name in ("llmgate", "mounted"):
            file.write_text(config or llmgate_config(urls))
            command = [sys.executable, "-m", "llmgate", "serve", "--config", file, *address]
            if name == "mounted":
                command = [sys.executable, "-m", "benchmarks.mounted", file, str(port)]
        elif name == "bare":
            command = [sys.executable, "-m", "benchmarks.cost.bare", str(port), *urls]
        elif name == "nginx":
            file.write_text(nginx_config(Path(folder), port, urls, "least_conn;" if smart else ""))
            command = ["nginx", "-e", "stderr", "-c", file]
        elif name == "vllm-router":
            command = [peer_program(name), *address, "--worker-urls", *urls, "--log-level", "warning"]
            command += ["--policy", "cache_aware" if smart else "round_robin", "--worker-startup-check-interval", "1"]
            command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        else:
            targets = [{"model": f"hosted_vllm/{model}", "api_base": f"{url}/v1", "api_key": "none"} for url in urls]
            settings = {
                "model_list": [{"model_name": model, "litellm_params": target} for target in targets],
                "router_settings": {"routing_strategy": "least-busy" if smart else "simple-shuffle"},
                "general_settings": {"master_key": KEY},
            }
            (file := file.with_suffix(".yaml")).write_text(json.dumps(settings))
            command = [peer_program(name), "--config", file, *address, "--telemetry", "False"]
            env = {
                "LITELLM_LOCAL_MODEL_COST_MAP": "True",
                "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
                "LITELLM_LOG": "ERROR",
            }
            env |= {"LITELLM_LOCAL_BLOG_POSTS": "True"}
        with running(Process(command, port, core=core, env=env)) as process:
            yield process
