"""Checks a tree in one pass. Every token is the model's own draw, so no tree can change an answer."""

from ntx.decode.draft.tree import ROOT, Tree
from ntx.decode.generation import Generation, Update
from ntx.runtime.passes import NO_PARENT, PAGE_SIZE, PassRunner, Row


def tree_rows(tree: Tree, sequence: int, root_slot: int, first_row: int) -> list[Row]:
    return [
        Row(
            token,
            sequence,
            root_slot + depth,
            root_slot + node,
            first_row + parent if node else NO_PARENT,
            True,
        )
        for node, (token, parent, depth) in enumerate(
            zip(tree.tokens, tree.parents, tree.depths, strict=True)
        )
    ]


def follow(
    tree: Tree, first_row: int, generation: Generation, runner: PassRunner
) -> tuple[list[Update], list[int]]:
    """Draws tokens for as long as the tree holds them. Returns them, and the nodes that they came from."""
    children = tree.children()
    updates, path = [], [ROOT]
    while True:
        row = first_row + path[-1]
        updates.append(generation.append_drawn(generation.token_from(runner, row), runner, row))
        node = children.get((path[-1], updates[-1].token))
        if node is None or updates[-1].finish_reason:
            return updates, path
        path.append(node)


def compacting_moves(path: list[int], root_slot: int, pages: list[int]) -> list[tuple[int, int]]:
    """Brings the path's keys and values together behind the root. They are already rotated for there."""

    def place(node: int) -> int:
        page, offset = divmod(root_slot + node, PAGE_SIZE)
        return pages[page] * PAGE_SIZE + offset

    return [(place(node), place(depth)) for depth, node in enumerate(path) if node != depth]
