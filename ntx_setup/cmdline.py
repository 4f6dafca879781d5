"""Kernel command lines: add arguments, drop the ones that contradict them, and leave every other byte."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ntx.sizes import GIB, MIB

HUGEPAGE_NAMES = frozenset({"default_hugepagesz", "hugepagesz", "hugepages"})

_PAGE_SIZES = (2 * MIB, GIB)  # of x86-64
_WORD = re.compile(r'(?:[^ \t\r\n"]|"[^"]*")+')
_INIT_SEPARATOR = "--"  # what follows it goes to init, not to the kernel
_CONTRADICTIONS = {
    "intel_iommu=on": {"intel_iommu": {"off"}},
    "intel_iommu=off": {"intel_iommu": {"on"}},
    "amd_iommu=off": {"amd_iommu": {"on", "force_enable"}},
    "iommu=pt": {
        "iommu": {"off", "nopt", "soft"},
        "iommu.passthrough": {"0", "n", "N", "off"},
        "amd_iommu": {"off"},
    },
}


@dataclass
class Edit:
    dropped: set[int] = field(default_factory=set)  # positions among the words
    added: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.dropped or self.added)


def split(line: str) -> list[str]:
    return _WORD.findall(line)


def parse(word: str) -> tuple[str, str]:
    """Name and value. The kernel ignores quotes, and takes - for _ in names."""
    name, _, value = word.replace('"', "").partition("=")
    return name.replace("-", "_"), value


def plan_edit(words: Sequence[str], wanted: Sequence[str]) -> Edit:
    """In wanted, each hugepagesz= is followed by its hugepages=."""
    words = _for_kernel(words)
    edit = Edit()
    for position, argument in enumerate(wanted):
        name, value = parse(argument)
        if name == "hugepagesz":
            _plan_pool(words, _page_bytes(value), list(wanted[position : position + 2]), edit)
        elif name != "hugepages":
            _plan_switch(words, argument, edit)
    return edit


def satisfies(line: str, wanted: Sequence[str]) -> bool:
    return not plan_edit(split(line), wanted)


def edit_line(line: str, wanted: Sequence[str]) -> str:
    edit = plan_edit(split(line), wanted)
    line = _without(line, edit.dropped)
    return _insert(line, len(_for_kernel(split(line))), edit.added)


def obstacle(line: str, wanted: Sequence[str]) -> str:
    """Why the edited line would not do what is wanted and no more; empty if it would."""
    if line.count('"') % 2:
        return "has a quote that is never closed"
    others = reserved_pages(split(line))
    others = {size: pages for size, pages in others.items() if size not in hugepage_pools(wanted)}
    if reserved_pages(split(edit_line(line, wanted))) != others | reserved_pages(wanted):
        return "has a hugepages= that does not clearly belong to one hugepagesz="
    return ""


def undo_edit(line: str, before: str, wanted: Sequence[str]) -> str:
    """Take edit_line(before, wanted) out of line, which the user may have changed since."""
    if line in (before, edit_line(before, wanted)):
        return before
    old, words = split(before), _for_kernel(split(line))
    edit = plan_edit(old, wanted)
    ours = _added_positions(words, edit.added)
    if edit.added and not ours:
        return line  # the user has taken our edit out, or written over it
    pool = {position for position in edit.dropped if parse(old[position])[0] in HUGEPAGE_NAMES}
    changed = reserved_pages(split(_without(line, ours))).items() - reserved_pages(words).items()
    if any(size not in hugepage_pools(wanted) for size, _ in changed):
        # A count of the user's follows our pool, and would pass to another page size without it.
        ours = {position for position in ours if parse(words[position])[0] not in HUGEPAGE_NAMES}
    line = _without(line, ours)
    retyped = set(_for_kernel(split(line)))
    line = _put_back(
        line, old, {position for position in edit.dropped - pool if old[position] not in retyped}
    )
    for size, positions in hugepage_pools(_for_kernel(old)).items():
        if pool.issuperset(positions):
            line = _put_pool_back(line, old, size, positions)
    return line


def reserved_pages(words: Sequence[str]) -> dict[int, int]:
    """How many pages of each size the kernel will reserve, by the rules of its mm/hugetlb.c."""
    pages = dict.fromkeys([0, *_PAGE_SIZES], 0)  # under 0, a count that comes before any size
    named, default, current, counted, is_rejected = set(), 0, 0, None, False
    for name, value in map(parse, _for_kernel(words)):
        size = _page_bytes(value)
        if name == "hugepages":
            if not is_rejected and counted != current:
                pages[current], counted = _page_count(value), current
            is_rejected = False
        elif name == "hugepagesz":
            is_rejected = size not in _PAGE_SIZES or (size in named and (size != default or pages[size] > 0))
            if not is_rejected:
                current = size
        elif name == "default_hugepagesz":
            is_rejected = size not in _PAGE_SIZES or default > 0
            if not is_rejected:
                default, current = size, current if size in named else size
                pages[size], pages[0] = pages[0] or pages[size], 0
        named.add(current)
    pages[default or 2 * MIB] = pages.pop(0) or pages[default or 2 * MIB]
    return {size: count for size, count in pages.items() if count}


def hugepage_pools(words: Sequence[str]) -> dict[int, list[int]]:
    """For each page size, the positions of the hugepagesz= and hugepages= words that describe it."""
    arguments = [parse(word) for word in words]
    size = next((_page_bytes(value) for name, value in arguments if name == "default_hugepagesz"), 2 * MIB)
    pools: dict[int, list[int]] = {}
    for position, (name, value) in enumerate(arguments):
        if name in ("default_hugepagesz", "hugepagesz"):
            size = _page_bytes(value)
        if name in ("hugepagesz", "hugepages"):
            pools.setdefault(size, []).append(position)
    return pools


def _plan_pool(words: Sequence[str], size: int, pair: list[str], edit: Edit) -> None:
    positions = hugepage_pools(words).get(size, [])
    counts = [parse(words[position]) for position in positions if parse(words[position])[0] == "hugepages"]
    # The kernel ignores a size's second mention.
    if counts != list(map(parse, pair[1:])) or len(positions) > 2:
        edit.dropped.update(positions)
        edit.added += pair


def _plan_switch(words: Sequence[str], argument: str, edit: Edit) -> None:
    wanted_name, wanted_value = parse(argument)
    present = False
    for position, (name, value) in enumerate(map(parse, words)):
        options = value.split(",")
        contrary = _CONTRADICTIONS.get(argument, {}).get(name, set())
        if contrary.intersection(options):
            edit.dropped.add(position)
            if others := [option for option in options if option not in contrary]:
                edit.added.append(f"{name}={','.join(others)}")
        elif name == wanted_name and wanted_value in options:
            present = True
    if not present:
        edit.added.append(argument)


def _added_positions(words: list[str], added: list[str]) -> set[int]:
    """A pool counts as ours only while both of its words stand as we wrote them."""
    positions: set[int] = set()
    for index, word in enumerate(added):
        name = parse(word)[0]
        if name != "hugepages":
            phrase = added[index : index + (2 if name == "hugepagesz" else 1)]
            unclaimed = (start for start in range(len(words)) if start not in positions)
            starts = [start for start in unclaimed if words[start : start + len(phrase)] == phrase]
            positions.update(range(starts[-1], starts[-1] + len(phrase)) if starts else ())
    return positions


def _put_back(line: str, old: list[str], positions: Collection[int]) -> str:
    """Each word goes behind the word that it used to follow."""
    for position in sorted(positions):
        words = _for_kernel(split(line))
        anchor = next((word for word in reversed(old[:position]) if word in words), None)
        line = _insert(line, words.index(anchor) + 1 if anchor else 0, [old[position]])
    return line


def _put_pool_back(line: str, old: list[str], size: int, positions: list[int]) -> str:
    """A count takes its page size from the words before it, and 512 pages of 1 GiB are no way to boot."""
    words = _for_kernel(split(line))
    if size in hugepage_pools(words):
        return line  # the user has set this pool since
    ours = {size: pages} if (pages := reserved_pages(old).get(size)) else {}
    in_place = _put_back(line, old, positions)
    if reserved_pages(split(in_place)) == reserved_pages(words) | ours:
        return in_place
    page_size = "1G" if size == GIB else "2M"
    return _insert(line, len(words), [f"hugepagesz={page_size}", f"hugepages={pages}"]) if pages else line


def _page_bytes(value: str) -> int:
    """The kernel reads a number and one letter, so 1G, 1GB and 1GiB are the same."""
    match = re.match(r"(?:0x([0-9a-f]{1,16})|([0-9]{1,20}))([kmg]?)", value.lower())
    if match is None:
        return 0
    return (int(match[1], 16) if match[1] else int(match[2])) << 10 * " kmg".index(match[3] or " ")


def _page_count(value: str) -> int:
    """A number, or NODE:NUMBER for each NUMA node."""
    return sum(map(int, re.findall(r"(?:^|,)(?:[0-9]+:)?([0-9]{1,20})", value)))


def _for_kernel(words: Sequence[str]) -> list[str]:
    return list(words[: words.index(_INIT_SEPARATOR)] if _INIT_SEPARATOR in words else words)


def _without(line: str, positions: Collection[int]) -> str:
    """Each word takes the space before it along, or the space after if it starts a line."""
    for position, match in reversed(list(enumerate(_WORD.finditer(line)))):
        if position in positions:
            head, tail = line[: match.start()], line[match.end() :]
            starts_line = not head.rpartition("\n")[2].strip()
            line = head + tail.lstrip(" \t") if starts_line else head.rstrip(" \t") + tail
    return line


def _insert(line: str, position: int, words: Sequence[str]) -> str:
    matches = list(_WORD.finditer(line))
    if not words:
        return line
    if position == 0:
        return " ".join([*words, line]) if matches else " ".join(words) + line
    end = matches[position - 1].end()
    return " ".join([line[:end], *words]) + line[end:]
