"""A model's table of n-gram embeddings may come as a file of its own, which then lies beside it."""

from collections.abc import Container, Iterable
from pathlib import Path

from ntx.errors import ModelError
from ntx.gguf.metadata import Metadata

TABLE_NAME = "per_layer_token_embd.weight"


def lacks_table(metadata: Metadata, tensors: Container[str]) -> bool:
    return bool(_table_settings(metadata).get("layers")) and TABLE_NAME not in tensors


def is_table_for(model: Metadata, metadata: Metadata, tensors: Iterable[str]) -> bool:
    return list(tensors) == [TABLE_NAME] and _table_settings(metadata) == _table_settings(model)


def missing_table(model: Path) -> ModelError:
    return ModelError(
        f"{model} comes without its table of n-grams ({TABLE_NAME}). "
        "Put the GGUF file that holds it, often named ple-*.gguf, in the same folder."
    )


def _table_settings(metadata: Metadata) -> dict[str, object]:
    prefix = f"{metadata.get('general.architecture')}.ple."
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
