"""Trees of guessed tokens."""

from dataclasses import dataclass

ROOT = 0


@dataclass(frozen=True)
class Tree:
    """Likeliest node first, so its first nodes are a tree too. The root is the newest token of the answer."""

    tokens: list[int]
    parents: list[int]
    depths: list[int]
    chances: list[float]  # that the model will go through the node, as its drafter judges

    def __len__(self) -> int:
        return len(self.tokens)

    def cut(self, size: int) -> "Tree":
        return Tree(self.tokens[:size], self.parents[:size], self.depths[:size], self.chances[:size])

    def likeliest_path(self) -> list[int]:
        nodes = [ROOT]
        for node in range(1, len(self)):
            if self.parents[node] == nodes[-1]:
                nodes.append(node)
        return nodes

    def likeliest_chain(self) -> "Tree":
        nodes = self.likeliest_path()
        depths = list(range(len(nodes)))
        return Tree(
            [self.tokens[at] for at in nodes],
            [ROOT, *depths[:-1]],
            depths,
            [self.chances[at] for at in nodes],
        )

    def children(self) -> dict[tuple[int, int], int]:
        """Nodes by parent and token."""
        return {(self.parents[node], self.tokens[node]): node for node in range(1, len(self))}


class Guesses:
    """A tree that drafters add to, from which the best nodes are then taken."""

    def __init__(self, root_token: int, max_depth: int) -> None:
        self.max_depth = max_depth
        self.tokens = [root_token]
        self.parents = [ROOT]
        self.depths = [0]
        self._steps = [1.0]  # each node's chance, given its parent
        self._nodes: dict[tuple[int, int], int] = {}

    def add(self, parent: int, token: int, step_chance: float) -> int:
        """Where two guesses agree, the surer one counts."""
        node = self._nodes.setdefault((parent, token), len(self.tokens))
        if node < len(self.tokens):
            self._steps[node] = max(self._steps[node], step_chance)
        else:
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(self.depths[parent] + 1)
            self._steps.append(step_chance)
        return node

    def best(self, size: int) -> Tree:
        chances = [1.0]
        for parent, step in zip(self.parents[1:], self._steps[1:], strict=True):
            chances.append(chances[parent] * min(step, 1.0))
        # The sort is stable, so a child that is as likely as its parent still follows it.
        order = sorted(range(len(chances)), key=chances.__getitem__, reverse=True)[:size]
        places = {node: place for place, node in enumerate(order)}
        return Tree(
            [self.tokens[node] for node in order],
            [places[self.parents[node]] for node in order],
            [self.depths[node] for node in order],
            [chances[node] for node in order],
        )
