"""One sequence: its pages, and what is known of the tokens in them."""

import bisect
import itertools
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from attentile.kvcache.progress import Progress

History = tuple[tuple[int, Progress], ...]
Tree = tuple[int, ...]  # each node's parent, or -1. See trees.py.


@dataclass(slots=True)
class Holding:
    """One sequence's tokens."""

    pages: "array[int]"  # of the tokens from `evicted` on
    length: int = 0  # evicted tokens included
    evicted: int = 0  # a multiple of the page size
    salt: str = ""
    tokens: tuple[int, ...] = ()  # its first token ids, as far as the caller has named them. They may pass `length`.
    # Its latest step, after any earlier ones that a layer may not have stored, each with its first token's position.
    steps: History = ()
    root: int = 0  # if its last tokens are a tree, the position of the first
    tree: Tree = ()

    def tree_before(self, length: int) -> Tree:
        return self.tree[: max(length - self.root, 0)]

    def slot(self, position: int, page_size: int) -> int:
        page, offset = divmod(position - self.evicted, page_size)
        return self.pages[page] * page_size + offset

    def end_step(self) -> None:
        if self.steps:
            self.steps[-1][1].end()

    def steps_before(self, length: int) -> History:
        return tuple(x for x in self.steps if x[0] < length)

    def gaps(self) -> list[tuple[int, int]]:
        """`(position, layers)` for each step that some layers have not stored, the earliest first."""
        return [(start, step.missing) for start, step in self.steps if step.missing and start < self.length]

    def stored(self) -> int:
        """Its length up to the first gap."""
        for start, step in self.steps:
            if step.missing:
                return start
        return self.length

    def doubtful_steps(self) -> History:
        """The steps to keep in mind: each layer's first gap, and those that are unconfirmed. All must have ended."""
        kept, lacking = [], 0
        for start, step in self.steps:
            if start < self.length and (step.missing | step.unconfirmed) & ~lacking:
                kept.append((start, step))
                lacking |= step.missing
        return tuple(kept)


def refresh(holdings: Iterable[Holding], wait: bool = False) -> set[Progress]:
    """Brings these sequences' steps up to date, and returns them."""
    steps = {step for holding in holdings for _, step in holding.steps}
    for step in steps:
        step.refresh(wait)
    return steps


def shared_pages(holdings: Iterable[Holding]) -> int:
    """How many pages, in all, sequences have in common with the one before them. Only a prefix is ever shared."""

    def common(a: "array[int]", b: "array[int]") -> int:
        if not (a and b) or a[0] != b[0]:
            return 0
        return bisect.bisect(range(min(len(a), len(b))), False, key=lambda i: a[i] != b[i])

    return sum(common(a.pages, b.pages) for a, b in itertools.pairwise(holdings))
