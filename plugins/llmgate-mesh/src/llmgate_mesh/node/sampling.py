"""Chooses each next token."""

from collections import Counter
from typing import Any

import torch

from llmgate import GatewayError
from llmgate_mesh.node.request import ChatRequest

_GREEDY_BELOW = 1e-5


class Sampler:
    def __init__(self, request: ChatRequest) -> None:
        self._request = request
        self._chosen: Counter[int] = Counter()
        self._generator = torch.Generator()
        if request.seed in (None, -1):
            self._generator.seed()
        else:
            self._generator.manual_seed(request.seed % 2**64)

    def choose(self, logits: Any) -> int:
        if not torch.isfinite(logits).all():
            raise GatewayError(502, "The route's tensors are not finite numbers.", code="route_failed")
        logits = self._penalised(logits)
        temperature = 1 if self._request.temperature is None else self._request.temperature
        token = int(logits.argmax()) if temperature < _GREEDY_BELOW else self._draw(logits / temperature)
        self._chosen[token] += 1
        return token

    def _penalised(self, logits: Any) -> Any:
        frequency, presence = self._request.frequency_penalty or 0, self._request.presence_penalty or 0
        if self._chosen and (frequency or presence):
            logits = logits.clone()
            logits[list(self._chosen)] -= torch.tensor(list(self._chosen.values())) * frequency + presence
        return logits

    def _draw(self, logits: Any) -> int:
        top_k, top_p = self._request.top_k or 0, self._request.top_p
        if 0 < top_k < len(logits):
            logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
        chances = logits.softmax(0)
        if top_p is not None and top_p < 1:
            ranked, order = chances.sort(descending=True)
            chances[order[1:][ranked.cumsum(0)[:-1] >= top_p]] = 0
        return int(torch.multinomial(chances, 1, generator=self._generator))
