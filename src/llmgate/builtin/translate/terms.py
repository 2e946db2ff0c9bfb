"""What a request gives up when a backend refuses it."""

import re
from collections.abc import MutableMapping

from llmgate import BackendError, Failure

Known = MutableMapping[tuple[str, str, str, str], bool]


class Terms:
    """For one attempt. `known` has what each model of each backend has refused before."""

    def __init__(self, known: Known, backend: str, model: str) -> None:
        self.left_out: list[str] = []
        self._known, self._scope = known, (backend, model)
        self._offered: dict[tuple[str, str], str] = {}
        self._conceded: list[tuple[str, str]] = []

    def allows(self, name: str, wording: str, value: object = None, *, remembered: bool = True) -> bool:
        """Whether to send something. `wording` finds its refusal, which is `remembered` only for this `value`."""
        term = name, str(hash(repr(value))) if remembered else ""
        if term in self._conceded or (*self._scope, *term) in self._known:
            return False
        self._offered[term] = wording
        return True

    def leave_out(self, name: str) -> None:
        if name not in self.left_out:
            self.left_out.append(name)

    def keeps(self, name: str, wording: str | None = None, value: object = None, *, remembered: bool = True) -> bool:
        """As `allows`, for something that has no substitute."""
        if not (allowed := self.allows(name, wording or rf"\b{name}\b", value, remembered=remembered)):
            self.leave_out(name)
        return allowed

    def concede(self, error: BackendError) -> bool:
        """Returns whether there is something to give up."""
        said = f"{error.message} {(error.body or b'')[:4096].decode(errors='replace')}"
        offered, self._offered = self._offered, {}
        refused = [term for term, wording in offered.items() if re.search(wording, said, re.IGNORECASE)]
        self._conceded += refused[:1] if error.failure is Failure.REJECTED else ()
        return bool(refused) and error.failure is Failure.REJECTED

    def accepted(self) -> None:
        """Only the last concession is known to have been needed."""
        if self._conceded and self._conceded[-1][1]:
            self._known[(*self._scope, *self._conceded[-1])] = True
