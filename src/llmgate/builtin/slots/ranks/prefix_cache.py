"""A model of one rank's prefix cache: a tree of the prompts sent there, evicted as vLLM and SGLang evict."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import OrderedDict

from msgspec import Struct

from llmgate import Prefixes
from llmgate.builtin.slots.ranks.conversations import Turn


class Node(Struct, eq=False):
    """The bytes of a prompt from `start` to `end`. One with no keys is memory that no later prompt can match."""

    start: int
    end: int
    keys: list[int] = []
    ends: list[int] = []
    parent: Node | None = None
    children: int = 0
    users: int = 0
    turn: Turn | None = None
    """The one that used it last."""
    released: float = 0.0


class PrefixCache:
    """Sizes are bytes of prompt. What no running call uses goes in order of last use, and from its end."""

    def __init__(self) -> None:
        self.size = 0
        self.in_use = 0
        self._nodes: dict[int, Node] = {}
        self._idle: OrderedDict[Node, None] = OrderedDict()
        """A node always comes before its parent."""

    def match(self, prompt: Prefixes) -> int:
        """How many of the prompt's keys it holds."""
        keys, nodes = prompt.keys, self._nodes
        if not keys or keys[0] not in nodes:
            return 0
        return bisect_left(keys, True, key=lambda key: key not in nodes)

    def shared(self, prompt: Prefixes, depth: int) -> int:
        """The bytes of a match that running calls already hold."""
        node = self._nodes[prompt.keys[depth - 1]] if depth else None
        while node is not None and not node.users:
            node = node.parent
        return 0 if node is None else min(node.end, prompt.sizes[depth - 1])

    def idle_since(self, prompt: Prefixes, depth: int) -> float | None:
        node = self._nodes[prompt.keys[depth - 1]] if depth else None
        return None if node is None or node.users else node.released

    def acquire(self, prompt: Prefixes) -> Node | None:
        """Adds a prompt, and holds it until the node returned is released."""
        depth = self.match(prompt)
        last = self._split(prompt.keys[depth - 1]) if depth else None
        if keys := prompt.keys[depth:]:
            start = last.end if last else 0
            # Each prompt spreads the size of its media in its own way.
            ends = [size - (prompt.sizes[depth - 1] if depth else 0) + start for size in prompt.sizes[depth:]]
            if last is None or last.children or last.users:
                last = Node(start, start, parent=last)
                if last.parent is not None:
                    last.parent.children += 1
            last.keys += keys
            last.ends += ends
            last.end = ends[-1]
            self.size += last.end - start
            self._nodes.update(dict.fromkeys(keys, last))
        node = last
        while node is not None:
            if not node.users:
                self._idle.pop(node, None)
                self.in_use += node.end - node.start
            node.users += 1
            node = node.parent
        return last

    def release(self, last: Node | None, now: float, turn: Turn | None, unread: int = 0) -> None:
        """`unread` is the bytes at the prompt's end that the server never read."""
        node = last
        while node is not None:
            node.users -= 1
            node.released, node.turn = now, turn
            if not node.users:
                self._idle[node] = None
                self.in_use -= node.end - node.start
            node = node.parent
        if unread and last is not None and not last.users and not last.children:
            self._trim(last, unread)

    def count_in_use(self, size: int) -> None:
        """For the part of a running prompt that has no key. A negative size frees it."""
        self.size += size
        self.in_use += size

    def fill(self, size: int, now: float) -> None:
        """Adds what nobody will ask for again: an answer, or a prompt that did not pass through us."""
        if size > 0:
            self.size += size
            self._idle[Node(0, size, released=now)] = None

    def evict_to(self, size: float) -> None:
        while self.size > size and self._idle:
            self._trim(next(iter(self._idle)), int(self.size - size) + 1)

    def evict_idle_since(self, when: float) -> None:
        while self._idle and (node := next(iter(self._idle))).released <= when:
            self._trim(node, node.end - node.start)

    def evicts_kept(self, size: float, now: float, priority: float, own: Turn | None) -> bool:
        """Whether evicting `size` bytes would touch another conversation that is likely to return."""
        for node in self._idle:
            if size <= 0:
                break
            if (turn := node.turn) is None or turn is not own:
                if turn is not None and turn.kept_until > now and turn.priority >= priority:
                    return True
                size -= node.end - node.start
        return False

    def _split(self, key: int) -> Node:
        """The node that ends at this key. The caller is about to use it, so it needs no place among the idle."""
        node = self._nodes[key]
        if node.keys[-1] == key:
            return node
        count = node.keys.index(key) + 1
        head = Node(node.start, node.ends[count - 1], node.keys[:count], node.ends[:count], node.parent, 1, node.users)
        del node.keys[:count], node.ends[:count]
        node.start, node.parent = head.end, head
        self._nodes.update(dict.fromkeys(head.keys, head))
        return head

    def _trim(self, node: Node, size: int) -> None:
        end = max(node.end - size, node.start)
        count = bisect_right(node.ends, end)
        if node.keys:
            end = node.ends[count - 1] if count else node.start
        for key in node.keys[count:]:
            del self._nodes[key]
        del node.keys[count:], node.ends[count:]
        self.size -= node.end - end
        node.end = end
        if end == node.start:
            del self._idle[node]
            if node.parent is not None:
                node.parent.children -= 1
