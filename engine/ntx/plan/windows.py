"""How many frames the layers with a sliding window need. A frame holds their part of one KV page."""

_PAGE_SIZE = 32
# Chat templates rewrite the generation prompt, so a checkpoint also resumes this many pages before its end.
CHECKPOINT_MARGIN = 1
_IDLE_CHECKPOINTS = 2
# A short window's checkpoints are cheap, and each may spare a chat its whole prefill.
_IDLE_PAGES = 64
_CACHE_PAGES_PER_IDLE_PAGE = 16
OWN_REACH = 64  # where frames spill, a pass of so many rows of one sequence still needs no loan


def window_pages(size: int, sequences: int, reach: int, cache_pages: int = 0) -> int:
    """The frames of an arena: what running sequences hold at most, and room for two checkpoints or more.

    A row sees `size` keys. A pass, or a tree that grows over several, writes up to `reach` rows in all.
    A KV cache of many pages holds many chats, so it gets more checkpoints if they are small.
    """
    checkpoint = CHECKPOINT_MARGIN + pages_behind(size) + 1
    idle = max(_IDLE_CHECKPOINTS * checkpoint, min(_IDLE_PAGES, cache_pages // _CACHE_PAGES_PER_IDLE_PAGE))
    return running_pages(size, sequences, reach) + idle


def running_pages(size: int, sequences: int, reach: int) -> int:
    """The most pages that the sequences' windows and new rows can touch, however the rows are shared out."""
    # At worst, a sequence's first new row ends a page and its last begins one.
    return sequences * pages_behind(size) + (reach + sequences * 2 * (_PAGE_SIZE - 1)) // _PAGE_SIZE


def pages_behind(size: int) -> int:
    """How many earlier pages the rows of a page see."""
    return -(-(size - 1) // _PAGE_SIZE)
