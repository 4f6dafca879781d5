"""In place of logits: how a text's rows become one vector, or one score."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from ntx.blocks.emitter import Emitter, Linear, Norm
from ntx.blocks.operations import Operation
from ntx.blocks.reader import MAYBE, Reader
from ntx.blocks.sandwich import normed
from ntx.blocks.weights import Use, Weight, used_as

POOLING_KEY = "pooling_type"
NORMALISING_KEY = "normalize_embeddings"  # Ollama's. llama.cpp has none, and always normalises
RAW_SCORES_KEY = "classifier.raw_scores"  # ours: no sigmoid follows
_LABELS_KEY = "classifier.output_labels"


class Pool(IntEnum):
    """As GGUF numbers them."""

    MEAN = 1
    FIRST = 2
    LAST = 3
    SCORE = 4


@dataclass(frozen=True)
class Scorer:
    """output(tanh(hidden(x))). Two outputs are for "yes" and "no", and their difference counts."""

    hidden: Linear | None
    output: Linear
    squashes: bool  # by a sigmoid

    @classmethod
    def read(cls, t: Reader) -> Self:
        key, width = f"{t.architecture}.{_LABELS_KEY}", t.sizes.width
        labels = list(t.metadata.strings(key)) if key in t.metadata else [""]
        t.support(len(labels) == 1 or labels == ["yes", "no"], f"a classifier of {len(labels)} labels")
        hidden = t.maybe(MAYBE, "pooler", "cls.weight", width, width)
        shape = (width, 2) if len(labels) == 2 else (width,)
        return cls(
            Linear(hidden, t.tensor("scorer_bias", "cls.bias", width)) if hidden else None,
            Linear(
                t.tensor("scorer", "cls.output.weight", *shape),
                t.maybe(MAYBE, "scorer_bias", "cls.output.bias", len(labels)),
            ),
            not t.flag(RAW_SCORES_KEY),
        )


@dataclass(frozen=True)
class Pooling:
    """A pass leaves its rows in the stream. Pooling and scoring them is the host's part, as sampling is."""

    rows: Pool  # never SCORE
    norm: Norm | None  # of each row
    normalises: bool  # the vector, to a length of 1
    scorer: Scorer | None

    @classmethod
    def read(cls, t: Reader, norm: Norm | None, scored_row: Pool) -> Self:
        stated = t.count(POOLING_KEY, 0)
        t.support(stated <= Pool.SCORE, f"the pooling type {stated}")
        # llama.cpp's converter states no pooling for an encoder's classifier.
        labelled = f"{t.architecture}.{_LABELS_KEY}" in t.metadata
        classifies = not stated and (labelled or t.maybe(MAYBE, "scorer", "cls.output.weight", t.sizes.width))
        if stated == Pool.SCORE or classifies:
            return cls(scored_row, norm, False, Scorer.read(t))
        normalises = bool(t.metadata.get(f"{t.architecture}.{NORMALISING_KEY}", True))
        return cls(Pool(stated or Pool.MEAN), norm, normalises, None)

    def weights(self) -> Iterator[Weight]:
        return used_as(Use.VECTOR, self.norm.weight if self.norm else None)

    def operations(self, emit: Emitter) -> list[Operation]:
        return [normed(emit, self.norm, emit.stream, emit.stream, adds=False)] if self.norm else []


def pooled_if_stated(t: Reader) -> Norm | Pooling:
    """The ending of a decoder, of which some files are for embedding or reranking."""
    norm = t.norm("output_norm")
    return Pooling.read(t, norm, Pool.LAST) if t.count(POOLING_KEY, 0) else norm
