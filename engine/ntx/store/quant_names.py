"""Chooses among the GGUF files of a repository or a folder, by the quantisation in their names."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from ntx.errors import ModelError
from ntx.gguf.file import PART_NAME
from ntx.gguf.head_file import HEAD_MARK
from ntx.store.projectors import is_projector

# For a name without :QUANT, best first.
PREFERRED_QUANTS = ("q4_k_m", "q8_0", "q5_k_m", "q6_k", "q4_k_s", "q4_0", "iq4_xs", "f16", "bf16")

_TABLE = re.compile(r"(?<![a-z0-9])(?<!no[-_])(?:ple|ngrams?)(?![a-z0-9])")
_QUANT = re.compile(r"(?<![a-z0-9])((?:ud-)?(?:[it]?q\d(?:_[a-z0-9]{1,3})+|nvfp4|b?fp?16|fp?32))(?![a-z0-9])")


def group_by_quant(names: Iterable[str]) -> dict[str, list[str]]:
    """The files of each model, parts in order. A model that no quantisation identifies goes by its name."""
    return _grouped(name for name in names if not (_is_table(name) or _is_head(name)))


def table_files(names: Iterable[str], quant: str) -> list[str]:
    """Those of the table of n-grams that goes best with a model's quantisation."""
    return _best_for(quant, _grouped(filter(_is_table, names)))


def head_files(names: Iterable[str], quant: str) -> list[str]:
    """The same of a head for drafting."""
    return _best_for(quant, _grouped(filter(_is_head, names)))


def _best_for(quant: str, groups: dict[str, list[str]]) -> list[str]:
    return groups.get(quant) or groups.get(preferred_quant(groups) or min(groups, default=""), [])


def _is_head(name: str) -> bool:
    return _base(name).startswith(f"{HEAD_MARK}-")


def _is_table(name: str) -> bool:
    return bool(_TABLE.search(_base(name)))


def _base(name: str) -> str:
    return PurePosixPath(name).name.lower()


def _grouped(names: Iterable[str]) -> dict[str, list[str]]:
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        lower = name.lower()
        if lower.endswith(".gguf") and not lower.endswith("imatrix.gguf") and not is_projector(name):
            part = PART_NAME.fullmatch(name)
            models.setdefault(part["stem"] if part else name[: -len(".gguf")], []).append(name)
    grouped: dict[str, list[str]] = {}
    # Some repositories hold one model both whole and split. The shortest name is the plainest.
    for stem, files in sorted(models.items(), key=lambda model: len(model[0])):
        parts = [name for name in files if PART_NAME.fullmatch(name)]
        quants = _QUANT.findall(stem.lower())
        label = re.sub(r"fp(?=16|32)", "f", quants[-1]) if quants else ""
        if not label or label in grouped:
            label = re.sub(r"[^a-z0-9_.-]", "-", PurePosixPath(stem).name.lower()).lstrip(".")
        grouped.setdefault(label or "model", parts or files)
    return grouped


def preferred_quant(available: Iterable[str]) -> str | None:
    labels = list(available)
    return (
        labels[0]
        if len(labels) == 1
        else next((quant for quant in PREFERRED_QUANTS if quant in labels), None)
    )


def choose_quant(name: str, available: Iterable[str], wanted: str | None) -> str:
    labels = sorted(available)
    chosen = wanted or preferred_quant(labels)
    if chosen is None or chosen not in labels:
        problem = f"has no {wanted} file" if wanted else "holds several models"
        raise ModelError(f"{name} {problem}. Write {name}:QUANT with one of {', '.join(labels)}.")
    return chosen
