"""Makes one completion, or one stream, of the answers to a call's parts."""

import json
from typing import Any

from llmgate import Usage
from llmgate.protocol import DONE, OPENAI, Event, choices_of, usage_object

_IDENTITY = ("id", "object", "created", "model", "system_fingerprint", "service_tier")


class Merger:
    """Takes the parts' choices as they come. `indexes` maps a part's own numbering to the client's."""

    def __init__(self, *, chat: bool) -> None:
        self._chat = chat
        self._head: dict[str, Any] | None = None
        self._choices: dict[int, dict[str, Any]] = {}
        self._announced = 0
        self._has_role: set[int] = set()
        self._usage: Usage | None = None
        self._reported: list[Any] = []

    def add_completion(self, completion: dict[str, Any], indexes: range) -> int:
        """Returns how many choices it had, since a server may ignore `n`."""
        self._note_head(completion)
        choices = sorted(choices_of(completion), key=lambda choice: choice.get("index", 0))
        for index, choice in zip(indexes, choices, strict=False):
            self._choices[index] = self._placed(choice, index, completion)
        return min(len(choices), len(indexes))

    def add_chunk(self, chunk: dict[str, Any], indexes: range) -> list[Event]:
        events = []
        for choice in choices_of(chunk):
            if not 0 <= (own := choice.get("index", 0)) < len(indexes):
                continue
            self._note_head(chunk)
            index = indexes[own]
            # The SDK's stream helper needs choices to first appear in order, so lower ones are opened empty.
            while self._announced < index:
                blank = {"delta": {"role": "assistant"}} if self._chat else {"text": ""}
                events.append(self._event({"index": self._announced, **blank, "logprobs": None, "finish_reason": None}))
            events.append(self._event(self._placed(choice, index, chunk)))
        return events

    def add_usage(self, usage: Usage, reported: object) -> None:
        """The prompt counts once, however many servers read it. `reported` is the part's own usage object."""
        if self._usage is None:
            own = OPENAI.usage_of(json.dumps({"usage": reported}).encode())  # llama.cpp reads it for each choice.
            once = own if own.prompt_tokens else usage
            self._usage = Usage(once.prompt_tokens, 0, once.cached_tokens)
        elif isinstance(reported, dict):
            reported = {key: value for key, value in reported.items() if not key.startswith("prompt_")}
        self._usage += Usage(0, usage.completion_tokens, 0, usage.estimated, usage.reasoning_tokens)
        self._reported.append(reported)

    def completion(self) -> dict[str, Any]:
        choices = [self._choices[index] for index in sorted(self._choices)]
        return {**(self._head or {}), "choices": choices, "usage": usage_object(self._usage or Usage(), self._reported)}

    def closing_events(self, *, include_usage: bool) -> list[Event]:
        return [Event.sse(self.completion()), DONE] if include_usage else [DONE]

    def _note_head(self, answer: dict[str, Any]) -> None:
        self._head = self._head or {key: answer[key] for key in _IDENTITY if key in answer}

    def _placed(self, choice: dict[str, Any], index: int, answer: dict[str, Any]) -> dict[str, Any]:
        """A part may have fallen back, and its choices must not pass for another model's."""
        if (model := answer.get("model")) and model != (self._head or {}).get("model"):
            return choice | {"index": index, "model": model}
        return choice | {"index": index}

    def _event(self, choice: dict[str, Any]) -> Event:
        index, delta = choice["index"], choice.get("delta")
        self._announced = max(self._announced, index + 1)
        if isinstance(delta, dict) and delta.get("role"):
            if index in self._has_role:  # The SDK would join the two.
                choice["delta"] = {key: value for key, value in delta.items() if key != "role"}
            self._has_role.add(index)
        return Event.sse({**(self._head or {}), "choices": [choice]})
