"""Which sequence holds which pages. Plain Python: no tensor is touched here."""

import collections
import contextlib
import dataclasses
import itertools
from array import array
from collections.abc import Callable, Mapping

from attentile.kvcache.holding import Holding, Tree
from attentile.kvcache.prefixes import Prefixes
from attentile.kvcache.progress import Gap, Progress

_ids = itertools.count()  # shared by all caches and never reused, so a stale or foreign id cannot pass for another

Copies = list[tuple[int, int]]  # (source, target) pages, or slots


class CacheFull(RuntimeError):
    """There are too few free pages for a step. The cache is as it was."""


class Allocator:
    """Counts each page's holders.

    Any line may be interrupted, by Ctrl-C for one. So the holdings alone are the truth, each change leaves them valid,
    and `repair` works out the counts and the free pages from them again. A step is ended before its pages are shared or
    let go. The caller refreshes a sequence's steps before it asks for anything that depends on their gaps.

    Args:
        reach: how many earlier tokens a query can see. None: all of them.
    """

    def __init__(self, pages: int, page_size: int, reach: int | None = None) -> None:
        self._page_size, self._reach = page_size, reach
        self._holdings: dict[int, Holding] = {}
        self._holders = [0] * pages
        self._prefixes = Prefixes(page_size)
        # A page without holders is in one of these. Remembered ones are taken last, the longest idle first.
        self._blank = list(reversed(range(pages)))
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()

    def __getitem__(self, sequence: int) -> Holding:
        if type(sequence) is not int or sequence not in self._holdings:
            raise ValueError(f"sequence {sequence!r} is not in this cache: it was freed, or did not come from it")
        return self._holdings[sequence]

    def without_tree(self, sequence: int) -> Holding:
        """A token that followed a tree's nodes, or a sequence that shared them, would see all its branches."""
        holding = self[sequence]
        if holding.tree:
            raise ValueError(f"sequence {sequence} ends in a tree: keep() one branch, or truncate() it away, first")
        return holding

    @property
    def free_pages(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def unused_slots(self) -> int:
        tails = collections.defaultdict(list)
        for holding in self._holdings.values():
            if holding.length % self._page_size:
                tails[holding.pages[-1]].append(holding.length % self._page_size)
        return sum(self._page_size - max(fills) for page, fills in tails.items() if len(fills) == self._holders[page])

    def stored(self, sequence: int) -> int:
        """The length before the sequence's first gap, or 0 if it cannot be truncated to that."""
        holding = self[sequence]
        length = holding.stored()
        return length if self._first_needed(length) >= holding.evicted else 0

    def add(self, prompt: tuple[int, ...] = (), salt: str = "") -> int:
        pages = self._prefixes.find(prompt[:-1], salt)  # the caller needs the last token's logits, so it must run it
        return self._register(Holding(array("q", pages), len(pages) * self._page_size, salt=salt, tokens=prompt))

    def remember(self, sequence: int, tokens: tuple[int, ...]) -> None:
        holding = self.without_tree(sequence)
        tokens = tokens[: holding.length]
        for position, (given, known) in enumerate(zip(tokens, holding.tokens, strict=False)):
            if given != known:
                raise ValueError(
                    f"tokens[{position}] is {given}, but add() or remember() was told that it is {known} in sequence "
                    f"{sequence}; pass the sequence's own token ids, from its start"
                )
        gone: list[int | None] = [None] * (min(holding.evicted, len(tokens)) // self._page_size)
        pages = [*gone, *holding.pages]
        if self._prefixes.contradicts(tokens, pages):
            raise ValueError(
                f"sequence {sequence} shares a page that was remembered with other tokens; pass the sequence's own "
                "token ids, from its start"
            )
        for position, layers in holding.gaps():
            if position < len(tokens) - len(tokens) % self._page_size:
                raise ValueError(
                    f"{Gap(sequence, position, layers)}. Run that step in every layer if it is not over, or "
                    "remember only tokens[: cache.stored(sequence)]"
                )
        holding.end_step()
        holding.tokens = max(holding.tokens, tokens, key=len)
        self._prefixes.record(tokens, holding.salt, pages)

    def fork(self, sequence: int) -> int:
        parent = self.without_tree(sequence)
        parent.end_step()
        return self._register(dataclasses.replace(parent, pages=parent.pages[:], tokens=parent.tokens[: parent.length]))

    def truncate(self, sequence: int, length: int) -> None:
        holding = self[sequence]
        if not 0 <= length <= holding.length:
            raise ValueError(f"length must be from 0 to the sequence's {holding.length} tokens, got {length}")
        if length and self._first_needed(length) < holding.evicted:
            raise ValueError(
                f"length must be 0 or at least {holding.evicted + (self._reach or 0)}, got {length}: the next token's "
                f"window would reach into the {holding.evicted} tokens that were evicted"
            )
        holding.end_step()
        if length == holding.length:
            return
        evicted = holding.evicted if length else 0
        kept = self._pages_for(length - evicted)
        known = holding.salt, holding.tokens[:length], holding.steps_before(length)
        tree = holding.root, holding.tree_before(length)
        try:
            self._holdings[sequence] = Holding(holding.pages[:kept], length, evicted, *known, *tree)
            self._release(holding.pages[kept:])
        except BaseException:
            self.repair({})
            raise

    def keep(self, branches: Mapping[int, Tree], move: Callable[[Copies], None]) -> None:
        """Turns each tree into one of its branches, which have been checked. `move` copies slots, all at once."""
        roots = {sequence: self[sequence].root for sequence in branches if self[sequence].tree}
        moves = []
        for sequence, root in roots.items():
            holding = self[sequence]
            for position, layers in holding.gaps():
                if position > root and branches[sequence]:  # a node would move to before its own gap
                    raise ValueError(f"{Gap(sequence, position, layers)}. Take it back with truncate() first")
            pairs = [(node, depth) for depth, node in enumerate(branches[sequence]) if node != depth]
            moves += [
                (holding.slot(root + x, self._page_size), holding.slot(root + y, self._page_size)) for x, y in pairs
            ]
        try:
            for sequence in roots:
                self[sequence].end_step()
            if moves:
                move(moves)
            for sequence, root in roots.items():
                self.truncate(sequence, root + len(branches[sequence]))
                self[sequence].tree = ()
        except BaseException:  # nodes may have been written over
            for sequence, root in roots.items():
                if self[sequence].tree:
                    self.truncate(sequence, root)
            raise

    def free(self, sequence: int) -> None:
        holding = self[sequence]
        try:
            if holding.steps:
                holding.steps[-1][1].drop(sequence)
            del self._holdings[sequence]
            self._release(holding.pages)
        except BaseException:
            holding.end_step()  # the sequence may live on, though the step has let go of it
            self.repair({})
            raise

    def pages_after(self, holding: Holding, count: int) -> int:
        """How many pages the sequence holds once it is extended by `count` tokens."""
        return self._pages_for(holding.length + count - holding.evicted) - self._expired(holding)

    def check_room(self, growing: list[tuple[Holding, int]]) -> None:
        """A dry run of `extend`, for sequences and their counts of new tokens. Raises CacheFull."""
        needed = sum([self._missing(holding, count) for holding, count in growing])
        if needed + len(growing) <= self.free_pages:  # even if each of them copies a page, and none evicts one
            return
        leaving = collections.Counter(page for x, _ in growing for page in x.pages[: self._expired(x)])
        available = self.free_pages + sum(self._holders[page] == count for page, count in leaving.items())
        for holding, count in growing:
            if count and holding.length % self._page_size:
                last = holding.pages[-1]
                if self._holders[last] - leaving[last] > 1:  # the last of its holders writes in place
                    leaving[last] += 1
                    needed += 1
        if needed > available:
            raise CacheFull(f"the step needs {needed} pages, but {available} of {len(self._holders)} are free")

    def extend(
        self,
        counts: Mapping[int, int],
        step: Progress | None = None,
        copy: Callable[[Copies], None] | None = None,
        trees: Mapping[int, Tree] | None = None,
    ) -> Copies:
        """Makes room for new tokens, once `check_room` has passed and the sequences' steps have ended.

        If it raises, the caller must call `repair` with the lengths from before.

        Args:
            step: is to store the tokens.
            copy: copies the shared pages that are about to be written to. Those pairs of pages are also returned.
            trees: of the sequences that will end in one, the new tokens included.
        """
        if self._reach is not None:
            for sequence in counts:
                self._evict(sequence)
        growing = [(self._holdings[sequence], count) for sequence, count in counts.items()]
        copies = self._unshare([x for x, count in growing if count and x.length % self._page_size], copy)
        for sequence, tree in (trees or {}).items():
            holding = self._holdings[sequence]
            holding.root = holding.length - len(holding.tree)
            holding.tree = tree
        for holding, count in growing:
            for _ in range(self._missing(holding, count)):
                holding.pages.append(self._take())
            if step is not None:
                holding.steps = (*holding.doubtful_steps(), (holding.length, step))
            holding.length += count
        return copies

    def repair(self, lengths: Mapping[int, int]) -> None:
        """Recovers from an exception in the middle of a change, and cuts these sequences back to these lengths."""
        while True:
            with contextlib.suppress(KeyboardInterrupt):  # the first one is still on its way to the caller
                for sequence, length in lengths.items():
                    holding = self._holdings[sequence]
                    holding.length, holding.steps = length, holding.steps_before(length)
                    holding.tree = holding.tree_before(length)
                    del holding.pages[self._pages_for(length - holding.evicted) :]
                return self._recount()

    def _recount(self) -> None:
        holders = collections.Counter(itertools.chain.from_iterable(x.pages for x in self._holdings.values()))
        pool = range(len(self._holders))
        free = [page for page in (*self._idle, *pool) if page not in holders]
        self._holders = [holders[page] for page in pool]
        self._idle = collections.OrderedDict.fromkeys(page for page in free if page in self._prefixes)
        self._blank = [page for page in reversed(pool) if page not in holders and page not in self._prefixes]

    def _evict(self, sequence: int) -> None:
        holding = self._holdings[sequence]
        if expired := self._expired(holding):
            evicted = holding.evicted + expired * self._page_size
            self._holdings[sequence] = dataclasses.replace(holding, pages=holding.pages[expired:], evicted=evicted)
            self._release(holding.pages[:expired])

    def _unshare(self, writers: list[Holding], copy: Callable[[Copies], None] | None) -> Copies:
        """Gives each of these sequences a last page of its own. It takes a copy only once the copy holds its tokens."""
        copies, copiers = [], []
        for holding in writers:
            last = holding.pages[-1]
            if self._holders[last] > 1:
                self._holders[last] -= 1
                copies.append((last, self._take()))
                copiers.append(holding)
            else:
                self._prefixes.forget(last)
        if copies and copy is not None:
            copy(copies)
        for holding, (_, target) in zip(copiers, copies, strict=True):
            holding.pages[-1] = target
        return copies

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def _missing(self, holding: Holding, count: int) -> int:
        return self._pages_for(holding.length + count - holding.evicted) - len(holding.pages)

    def _first_needed(self, length: int) -> int:
        """The first token that the one at position `length` can see."""
        return 0 if self._reach is None else max(length - self._reach, 0)

    def _expired(self, holding: Holding) -> int:
        """How many of its pages no later token can see, even after it is truncated to its first gap or its tree."""
        if self._reach is None:
            return 0
        length = holding.stored() or holding.length  # going back to 0 needs no page
        if holding.tree:
            length = min(length, holding.root)
        return max(length - self._reach - holding.evicted, 0) // self._page_size

    def _register(self, holding: Holding) -> int:
        sequence = next(_ids)
        try:
            for page in holding.pages:
                self._holders[page] += 1
                self._idle.pop(page, None)
            self._holdings[sequence] = holding
        except BaseException:
            self._holdings.pop(sequence, None)
            self.repair({})
            raise
        return sequence

    def _take(self) -> int:
        page = self._blank.pop() if self._blank else self._idle.popitem(last=False)[0]
        self._prefixes.forget(page)
        self._holders[page] = 1
        return page

    def _release(self, pages: "array[int]") -> None:
        for page in reversed(pages):  # so that a prefix outlives what follows it
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._prefixes:
                    self._idle[page] = None
                else:
                    self._blank.append(page)
