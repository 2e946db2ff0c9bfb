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
        """The largest group's ballots, in the order that they came. A tie goes to the group that was first."""
        return max(self._groups.values(), key=len, default=[])

    @property
    def has_majority(self) -> bool:
        return 2 * len(self.winners) > self.asked

    def decided(self, *, majority: bool = False) -> bool:
        """Whether the outcome is the same however the pending ballots fall."""
        winners = self.winners
        if not self.pending:
            return True
        if majority:
            return self.has_majority or 2 * (len(winners) + self.pending) <= self.asked
        earlier = True
        for group in (*self._groups.values(), []):
            if group is winners:
                earlier = False
            elif len(group) + self.pending + earlier > len(winners):
                return False
        return True
