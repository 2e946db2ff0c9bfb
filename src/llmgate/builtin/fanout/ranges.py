from bisect import insort


class Unassigned:
    """The choices that no part has, as runs of indexes. A part takes a run, since its seeds must be consecutive."""

    def __init__(self, count: int) -> None:
        self._indexes = list(range(count))

    def __len__(self) -> int:
        return len(self._indexes)

    def take(self, most: int) -> range:
        """The lowest run, cut to `most`."""
        first, count = self._indexes[0], 1
        while count < min(most, len(self._indexes)) and self._indexes[count] == first + count:
            count += 1
        del self._indexes[:count]
        return range(first, first + count)

    def give_back(self, indexes: range) -> None:
        for index in indexes:
            insort(self._indexes, index)
