"""Which pages of the KV cache hold what, so that sequences share the prefixes they have in common."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from ntx.decode.pages import PageTable, Tokens, pages_for
from ntx.decode.state.group import StateGroup
from ntx.decode.state.recurrent import RecurrentStates
from ntx.decode.state.stored import StoredPrefixes
from ntx.decode.state.window import WindowFrames
from ntx.runtime.passes import PAGE_SIZE, PAGE_STORE, DearPages, PassRunner, recurrent_group, window_groups

_RESTORE_ATTEMPTS = 4  # after each that meets a damaged file, a shorter prefix is tried


@dataclass(eq=False, slots=True)
class _Page:
    """A page that is offered for reuse has a parent: the page before it, or the root."""

    number: int
    users: int = 0
    parent: "_Page | None" = None
    tokens: Tokens = ()
    children: "dict[Tokens, _Page]" = field(default_factory=dict)


class _Prefix(NamedTuple):
    pages: list[_Page]  # at least those that hold the first `length` tokens
    length: int  # from which every group can go on
    known: int  # that the pages have. Beyond it, the tokens fork from all earlier ones


class StateCache:
    """Offered pages form a tree keyed by their tokens. Unused ones are overwritten oldest first.

    A sequence holds every ancestor of a page it holds and lets go of the last page first, so the oldest
    unused page is always a leaf.

    A page's number says nothing of where it lies: the runner brings the pages in use to the device.

    Layers that see everything keep every page, and resume at any token. Each other kind of state is a group,
    which follows the pages' fortunes and says where it can resume.

    A sequence is claimed, then reserves before each pass and offers after it, and is released.
    """

    def __init__(
        self,
        count: int,
        copy_kv: Callable[[Sequence[tuple[int, int]]], None],
        groups: Sequence[StateGroup] = (),
        idle_pages: int = 0,
        stored: StoredPrefixes | None = None,
        dear: DearPages | None = None,
    ) -> None:
        """Sequences hold up to `count` pages. The `idle_pages` beyond those only let prefixes last longer."""
        self._pages = [_Page(number) for number in range(count + idle_pages)]
        self._idle_pages = idle_pages
        self._stored = stored
        self._copy_kv = copy_kv
        self._groups = groups
        self._root = _Page(-1)
        self._blank = self._pages[::-1]
        self._unused: OrderedDict[_Page, int] = OrderedDict()  # since which pass
        self._passes = 0
        self._dear = dear
        if dear:
            for page in self._pages:
                dear.empty(page.number)

    @classmethod
    def of(cls, runner: PassRunner) -> Self:
        """Takes over the runner's state. Nothing else may run passes on it meanwhile."""
        groups: list[StateGroup] = [WindowFrames(each) for each in window_groups(runner)]
        if recurrent := recurrent_group(runner):
            groups.append(RecurrentStates(recurrent))
        archive = getattr(runner, "archive", None)
        stored = StoredPrefixes(archive, groups) if archive else None
        idle, dear = getattr(runner, "idle_pages", 0), getattr(runner, "dear_pages", None)
        return cls(runner.kv_pages, runner.copy_kv, groups, idle, stored, dear)

    def __len__(self) -> int:
        return len(self._pages) - self._idle_pages

    @property
    def cached(self) -> int:
        """Available pages that a later sequence may reuse."""
        return min(len(self._unused), self.available)

    @property
    def available(self) -> int:
        """Further pages that sequences may hold."""
        return len(self._blank) + len(self._unused) - self._idle_pages

    def sequences_within(self, wanted: int) -> int:
        """How many of the wanted sequences every group has room to run at once."""
        return min([wanted, *(group.sequences for group in self._groups)])

    def reach_within(self, wanted: int) -> int:
        """How many of the wanted slots a sequence that runs alone can reserve beyond those it has filled."""
        return min([wanted, *(group.reach for group in self._groups)])

    def shared_length(self, tokens: list[int]) -> int:
        """How many of `tokens` lie in whole pages that `claim` would share."""
        return self._longest_prefix(tokens).length // PAGE_SIZE * PAGE_SIZE

    def known_length(self, tokens: list[int]) -> int:
        """How many of `tokens` lie in whole pages on offer, whether or not every group can resume there."""
        return self._longest_prefix(tokens).known // PAGE_SIZE * PAGE_SIZE

    def claim(
        self, table: PageTable, tokens: list[int], spare: int = 0, prompt_length: int | None = None
    ) -> bool:
        """Gives an empty table room for `tokens`, filled with the longest prefix that every group can resume.

        False, with nothing changed, if that would leave fewer than `spare` pages available.
        The prompt, which is all of `tokens` by default, gets checkpoints where it forks and where it ends.
        """
        prefix = self._longest_prefix(tokens)
        needed = pages_for(len(tokens))
        held = sum(page.users > 0 for page in prefix.pages[: prefix.length // PAGE_SIZE])
        if needed - held + spare > self.available:
            return False
        if self._stored:
            prefix = self._restore(self._stored, tokens, prefix)
        whole, part = divmod(prefix.length, PAGE_SIZE)
        shared = prefix.pages[:whole]
        for page in shared:
            self._hold(page)
        table.pages += [page.number for page in shared]
        table.offered = whole
        table.filled = whole * PAGE_SIZE
        prompt_end = prompt_length or len(tokens)
        fork = min(prefix.known, prompt_end)
        table.checkpoints = (fork, prompt_end)
        table.fork = fork if fork > prefix.length else 0

        source = prefix.pages[whole].number if part else None
        if part:
            self._extend_from(table, prefix.pages[whole], part)
        for group in self._groups:
            group.resume(table, prefix.length, source)
        if source is not None and (target := table.pages[-1]) != source:
            self._copy_kv([(source * PAGE_SIZE + i, target * PAGE_SIZE + i) for i in range(part)])
        table.filled = prefix.length
        while len(table.pages) < needed:
            self.extend(table)
        return True

    def extend(self, table: PageTable) -> None:
        """Adds a page. One must be available."""
        if not self._blank:
            self._erase_oldest()
        self._append(table, self._blank.pop())

    def count_pass(self) -> None:
        """Gives up idle pages that have kept weights on the drive for too long."""
        self._passes += 1
        while (
            self._dear
            and len(self._pages) - len(self._blank) > self._dear.free
            and self._passes - next(iter(self._unused.values()), self._passes) > self._dear.patience
        ):
            self._erase_oldest()

    def reserve(self, table: PageTable, end: int) -> None:
        """Readies the slots up to `end` for a pass to write. Any pages that they lack must be available."""
        while len(table.pages) < pages_for(end):
            self.extend(table)
        for group in self._groups:
            group.reserve(table, end)

    def accept(self, guesses: Sequence[tuple[PageTable, int]]) -> None:
        """Of the last pass's guesses, each sequence keeps those that lead to a slot, and that one."""
        for group in self._groups if guesses else ():
            group.accept(guesses)

    def trim(self, table: PageTable, count: int) -> None:
        """Takes back the pages after the first `count`."""
        while len(table.pages) > count:
            self._let_go(self._pages[table.pages.pop()])

    def offer(self, table: PageTable, tokens: list[int]) -> None:
        """Lets others share the table's full pages, and lets groups give back what it has left behind."""
        self._offer_full_pages(table, tokens)
        if self._stored:
            self._stored.follow(table, tokens)

    def release(self, table: PageTable, tokens: list[int]) -> None:
        """Empties the table. What it held stays on offer until the room is needed."""
        self._offer_full_pages(table, tokens)
        if self._stored:
            self._stored.release(table)
        if table.offered < pages_for(table.filled):
            self._offer_next(table, tokens)
        for group in self._groups:
            group.release(table)
        self.trim(table, 0)
        table.filled = table.offered = 0

    def _offer_full_pages(self, table: PageTable, tokens: list[int]) -> None:
        for group in self._groups:
            group.note_pass(table)
        while table.offered < table.filled // PAGE_SIZE:
            self._offer_next(table, tokens)
            for group in self._groups:
                group.advance(table)

    def _restore(self, stored: StoredPrefixes, tokens: list[int], prefix: _Prefix) -> _Prefix:
        """The longest prefix once what the drive has of a longer one is on offer."""
        for _ in range(_RESTORE_ATTEMPTS):
            known = self._full_pages(tokens)
            found = stored.find(tokens, len(known))
            if not (prefixes := stored.resumable(found, prefix.length // PAGE_SIZE)):
                break
            is_whole = self._bring_back(stored, prefixes, known[: len(prefixes)], tokens)
            prefix = self._longest_prefix(tokens)
            if is_whole:
                break
        return prefix._replace(known=max(prefix.known, len(found) * PAGE_SIZE))

    def _bring_back(
        self, stored: StoredPrefixes, prefixes: list[bytes], known: list[_Page], tokens: list[int]
    ) -> bool:
        table = PageTable([page.number for page in known], offered=len(known))
        for page in known:
            self._hold(page)
        try:
            while len(table.pages) < len(prefixes):
                self.extend(table)
            arrived = stored.restore(PAGE_STORE, prefixes, tokens, list(enumerate(table.pages))[len(known) :])
            table.filled = (len(known) + arrived) * PAGE_SIZE
            while table.offered < len(known) + arrived:
                self._offer_next(table, tokens)
            return table.offered == len(prefixes) and all(
                group.adopt(table.pages, functools.partial(stored.restore, group.store, prefixes, tokens))
                for group in self._groups
            )
        finally:
            self.trim(table, 0)

    def _full_pages(self, tokens: list[int]) -> list[_Page]:
        # The last token is always evaluated again, since its logits are not kept.
        pages = []
        last = self._root
        for end in range(PAGE_SIZE, len(tokens), PAGE_SIZE):
            page = last.children.get(tuple(tokens[end - PAGE_SIZE : end]))
            if page is None:
                break
            pages.append(last := page)
        return pages

    def _longest_prefix(self, tokens: list[int]) -> _Prefix:
        pages = self._full_pages(tokens)
        last = pages[-1] if pages else self._root
        start = len(pages) * PAGE_SIZE
        rest = tuple(tokens[start : min(start + PAGE_SIZE, len(tokens) - 1)])

        numbers = [page.number for page in pages]
        best, length, known = pages, self._latest(numbers, start), start
        for page in last.children.values():
            end = start + _common_length(page.tokens, rest)
            known = max(known, end)
            if end > max(start, length) and (found := self._latest([*numbers, page.number], end)) > length:
                best, length = [*pages, page], found
        return _Prefix(best, length, known)

    def _latest(self, pages: list[int], length: int) -> int:
        """Where one group falls back to, another may not be able to resume."""
        while (
            agreed := min((group.latest(pages, length) for group in self._groups), default=length)
        ) < length:
            length = agreed
        return length

    def _extend_from(self, table: PageTable, source: _Page, length: int) -> None:
        """Adds the page that goes on from the first slots of `source`: that very one, if nothing is lost."""
        is_an_earlier_tail = length == len(source.tokens)
        goes_next_anyway = not self._blank and next(iter(self._unused)) is source
        if is_an_earlier_tail or goes_next_anyway:
            self._append(table, self._withdraw(source))
        else:
            self.extend(table)

    def _offer_next(self, table: PageTable, tokens: list[int]) -> None:
        start = table.offered * PAGE_SIZE
        content = tuple(tokens[start : min(start + PAGE_SIZE, table.filled)])
        parent = self._pages[table.pages[table.offered - 1]] if table.offered else self._root
        page = self._pages[table.pages[table.offered]]
        if twin := parent.children.get(content):
            for group in self._groups:
                group.merge(page.number, twin.number)
            self._hold(twin)
            self._let_go(page)
            table.pages[table.offered] = twin.number
        else:
            page.parent, page.tokens = parent, content
            parent.children[content] = page
        table.offered += 1

    def _append(self, table: PageTable, page: _Page) -> None:
        page.users = 1
        table.pages.append(page.number)

    def _hold(self, page: _Page) -> None:
        page.users += 1
        self._unused.pop(page, None)

    def _let_go(self, page: _Page) -> None:
        page.users -= 1
        if page.parent is None:
            self._erase(page)
        elif page.users == 0:
            self._unused[page] = self._passes

    def _withdraw(self, page: _Page) -> _Page:
        assert page.parent is not None and not page.children
        del self._unused[page]
        del page.parent.children[page.tokens]
        page.parent, page.tokens = None, ()
        return page

    def _erase_oldest(self) -> None:
        self._erase(self._withdraw(next(iter(self._unused))))

    def _erase(self, page: _Page) -> None:
        for group in self._groups:
            group.forget(page.number)
        if self._dear:
            self._dear.empty(page.number)
        self._blank.append(page)


def _common_length(first: Tokens, second: Tokens) -> int:
    for length, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return length
    return min(len(first), len(second))
