"""Leaves out the layers that change their input least."""

from collections.abc import Sequence
from dataclasses import replace

from ntx.errors import UsageError
from ntx.model.spec import ModelSpec


def layers_above(similarities: Sequence[float], threshold: float) -> tuple[int, ...]:
    skipped = tuple(index for index, similarity in enumerate(similarities) if similarity > threshold)
    if len(skipped) == len(similarities):
        raise UsageError(
            f"--skip-threshold {threshold} would skip every layer. Their similarities run from "
            f"{min(similarities):.4f} to {max(similarities):.4f}; start near the top."
        )
    return skipped


def without_layers(spec: ModelSpec, skipped: Sequence[int]) -> ModelSpec:
    """Nothing further on knows of them, so they are never read and have no memory or KV cache."""
    kept = [index for index in range(len(spec.layers)) if index not in skipped]
    return replace(
        spec,
        layers=tuple(spec.layers[index] for index in kept),
        windowed_layers=tuple(at for at, index in enumerate(kept) if index in spec.windowed_layers),
    )
