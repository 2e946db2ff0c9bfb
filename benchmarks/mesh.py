"""A model split over three nodes, against the same model unsplit: tokens a second, and memory.

Needs plugins/llmgate-mesh/requirements-node.txt. Every process has one thread, and only one subject runs at a time.
"""

import argparse
import contextlib
import json
import secrets
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from benchmarks.processes import Process, fetch, free_port, running

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARDS = ((0, 9), (10, 19), (20, 29))
MESSAGES = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]
LLMGATE = [sys.executable, "-m", "llmgate"]
UNSPLIT = "Unsplit, `generate()` in process"

Subject = Callable[[int], tuple[str, int]]
"""Given the most tokens to make, returns the text and how many it made."""


def in_process() -> Subject:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def generate(max_tokens: int) -> tuple[str, int]:
        prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=max_tokens, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True), len(tokens)

    return generate


def through(gateway: Process, model: str) -> Subject:
    def generate(max_tokens: int) -> tuple[str, int]:
        body = {"model": model, "messages": MESSAGES, "max_tokens": max_tokens, "temperature": 0}
        if (answer := fetch(f"{gateway.url}/v1/chat/completions", json.dumps(body).encode())) is None:
            raise RuntimeError(f"the gateway did not serve {model}")
        completion = json.loads(answer)
        return completion["choices"][0]["message"]["content"], completion["usage"]["completion_tokens"]

    return generate


def start_node(name: str, first: int, last: int, key: str) -> Process:
    port = free_port()
    flags = f"--name {name} --layers {first}-{last} --port {port} --threads 1 --networks 127.0.0.1"
    return Process([*LLMGATE, "mesh", "node", MODEL, *flags.split()], port, env={"LLMGATE_MESH_KEY": key})


def start_gateway(nodes: dict[tuple[str, int, int], Process], key: str, folder: Path) -> Process:
    lines = ['[[plugins]]\nuse = "mesh"\nkey = "${KEY}"\nmodels = ["whole", "split"]\nnetworks = ["127.0.0.1"]']
    for (name, first, last), node in nodes.items():
        if first == 0:
            lines.append(f'[[plugins.routes]]\nmodel = "{name}"')
        lines.append(f'[[plugins.routes.nodes]]\nendpoint = "{node.url}"\nshard_start = {first}\nshard_end = {last}')
    (config := folder / "llmgate.toml").write_text("\n".join(lines))
    port = free_port()
    return Process([*LLMGATE, "serve", "--config", config, "--port", str(port)], port, env={"KEY": key})


def measure(subjects: dict[str, Subject], rounds: int, tokens: int) -> dict[str, list[float]]:
    """Subjects take turns within each round, so that a change in the machine's load hits them alike."""
    rates: dict[str, list[float]] = {name: [] for name in subjects}
    for subject in subjects.values():
        subject(4)
    for _ in range(rounds):
        answers = set()
        for name, subject in subjects.items():
            began = time.perf_counter()
            answers.add(answer := subject(tokens))
            rates[name].append(answer[1] / (time.perf_counter() - began))
        if len(answers) > 1:
            raise RuntimeError(f"the subjects did not give the same answer: {answers}")
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=64)
    options, key = parser.parse_args(), secrets.token_hex()
    subjects = {UNSPLIT: in_process()}  # First, so that the model is downloaded once.
    with contextlib.ExitStack() as stack:
        parts = [("whole", 0, SHARDS[-1][1]), *(("split", *shard) for shard in SHARDS)]
        nodes = {part: stack.enter_context(running(start_node(*part, key))) for part in parts}
        for node in nodes.values():
            node.wait_for("/health")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        gateway = stack.enter_context(running(start_gateway(nodes, key, folder)))
        gateway.wait_for("/ready")
        subjects["One node, through the gateway"] = through(gateway, "whole")
        subjects["Three nodes, through the gateway"] = through(gateway, "split")
        rates = measure(subjects, options.rounds, options.tokens)
        memory = {part: node.memory() for part, node in nodes.items()}

    print("| Subject | Tokens a second | Against unsplit (range) |\n|---|---|---|")
    for name, own in rates.items():
        ratios = [rate / unsplit for rate, unsplit in zip(own, rates[UNSPLIT], strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {statistics.median(own):.1f} | {spread} |")
    print("\n| Node | Resident memory, MiB |\n|---|---|")
    for (_, first, last), size in memory.items():
        print(f"| Layers {first}-{last}{', with the embeddings' * (first == 0)} | {size / 2**20:.0f} |")


if __name__ == "__main__":
    main()
