"""How many replicas a Ray cluster has room for."""

import time
from typing import Any

import ray

_RECOUNT_SECONDS = 2


def count_places(on_gpus: bool) -> int:
    """One for each GPU, or for each node."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    return sum(int(node["Resources"].get("GPU", 0)) for node in nodes) if on_gpus else len(nodes)


class FillEveryPlace:
    """An autoscaling policy, so that a host which joins later gets its replicas too."""

    def __init__(self, on_gpus: bool) -> None:
        self._on_gpus = on_gpus
        self._places = 1
        self._due = 0.0

    def __call__(self, context: object) -> tuple[int, dict[str, Any]]:
        # Ray's controller asks ten times a second.
        if time.monotonic() >= self._due:
            self._places, self._due = count_places(self._on_gpus), time.monotonic() + _RECOUNT_SECONDS
        return self._places, {}
