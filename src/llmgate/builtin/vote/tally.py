"""Counts ballots, and knows when the result can no longer change."""

from collections.abc import Hashable


class Tally:
    def __init__(self, asked: int) -> None:
        self.asked = asked
        self.pending = asked
        self._groups: dict[Hashable, list[int]] = {}

    def cast(self, ballot: int, answer: Hashable) -> None:
        self.pending -= 1
        self._groups.setdefault(answer, []).append(ballot)

    def abstain(self) -> None:
        self.pending -= 1

    @property
    def winners(self) -> list[int]:
        """The largest group's ballots, in the order that they came."""
        return max(self._groups.values(), key=len, default=[])

    @property
    def has_majority(self) -> bool:
        return 2 * len(self.winners) > self.asked

    @property
    def has_plurality(self) -> bool:
        """A tie is none: the quicker answer is no likelier to be right."""
        return len(self.winners) > self._runner_up()

    def decided(self, *, majority: bool = False) -> bool:
        """Whether the outcome is the same however the pending ballots fall."""
        agreed = len(self.winners)
        if majority:
            return self.has_majority or 2 * (agreed + self.pending) <= self.asked
        return not self.pending or agreed > self._runner_up() + self.pending

    def _runner_up(self) -> int:
        return sorted([0, 0, *map(len, self._groups.values())])[-2]
