"""Attention to a short window, and beyond it to entries that each stand for a block of tokens.

All heads share one key, which is also their value. So RoPE is undone on the result.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ntx.blocks.emitter import Emitter, Linear, Norm, Steps, elementwise, linear_weights
from ntx.blocks.entries import ENTRY_INDEXER_KEYS, Choice, EntryIndexer, Pooler, entry_shape, rotating
from ntx.blocks.operations import (
    ABSENT,
    Attend,
    Compute,
    Formula,
    KvShape,
    Operand,
    Operation,
    Project,
    RmsNorm,
    Rope,
)
from ntx.blocks.reader import Reader
from ntx.blocks.weights import Use, Weight, used_as
from ntx.gguf.tensor import TensorInfo

COMPRESSED_KEYS = tuple(
    f"attention.{key}" for key in ("q_lora_rank", "sliding_window", "output_group_count", "output_lora_rank")
)
_INDEXED_BLOCK = 4  # blocks so short overlap, and an indexer chooses among them


def _pooler(t: Reader, name: str, shape: KvShape, rope: Rope) -> Pooler:
    width = shape.head_size * (2 if shape.block == _INDEXED_BLOCK else 1)
    t.require(2 * len(rope.frequencies) <= shape.head_size, "RoPE turns more values than a pooled key has")
    return Pooler(
        t.linear("pooled_values", f"{name}_kv", t.sizes.width, width),
        t.linear("pooled_scores", f"{name}_gate", t.sizes.width, width),
        t.floats("pooled_biases", f"{name}_ape.weight", width, shape.block),
        shape,
        Norm(t.tensor("pooled_norm", f"{name}_norm.weight", shape.head_size), t.epsilon),
        rope,
    )


@dataclass(frozen=True)
class CompressedAttention:
    query_down: Linear
    query_norm: Norm
    query: Linear
    key: Linear
    key_norm: Norm
    sinks: TensorInfo
    groups: tuple[Linear, ...]  # each takes some of the heads down to a low rank
    output: Linear
    shape: KvShape
    rope: Rope
    entries: Pooler | None
    indexer: EntryIndexer | None
    only_stores: bool = False  # its keys, where it has no entries

    @classmethod
    def read(cls, t: Reader, block: int, rope: Rope) -> Self:
        """With a `block` of 0, there is only the window."""
        width, heads, size = t.sizes.width, t.sizes.heads, t.sizes.head_size
        query_rank, window, groups, rank = map(t.count, COMPRESSED_KEYS)
        t.require(heads % groups == 0, f"it has {heads} heads in {groups} groups")
        indexer, budget = None, 0
        if block == _INDEXED_BLOCK:
            index_heads, index_size, budget = map(t.count, ENTRY_INDEXER_KEYS)
            keys = _pooler(t, "indexer_compressor", entry_shape(t, index_size, block, index_heads), rope)
            indexer = EntryIndexer.read(t, query_rank, keys, Choice(block, budget))
        grouped = t.tensor("grouped_output", "attn_output_a.weight", heads * size // groups, groups * rank)
        return cls(
            t.linear("query", "attn_q_a", width, query_rank),
            Norm(t.tensor("attn_q_a_norm", "attn_q_a_norm.weight", query_rank), t.epsilon),
            t.linear("query", "attn_q_b", query_rank, heads * size),
            t.linear("latent", "attn_kv", width, size),
            Norm(t.tensor("attn_kv_a_norm", "attn_kv_a_norm.weight", size), t.epsilon),
            t.tensor("sinks", "attn_sinks.weight", heads),
            tuple(Linear(grouped.part(at * rank, rank)) for at in range(groups)),
            t.linear("attention_output", "attn_output_b", groups * rank, width),
            KvShape(heads, 1, size, window, latent=True, listed=True),
            rope,
            _pooler(t, "attn_compressor", entry_shape(t, size, block, heads, budget), rope)
            if block
            else None,
            indexer,
        )

    def weights(self) -> Iterator[Weight]:
        yield from linear_weights(Use.MIXER, self.query_down, self.key, self.query)
        for part in (self.entries, self.indexer):
            yield from part.weights() if part else ()
        yield from linear_weights(Use.MIXER, *self.groups, self.output)
        yield from used_as(Use.VECTOR, self.query_norm.weight, self.key_norm.weight, self.sinks)

    def steps(self, emit: Emitter, norm: RmsNorm) -> Steps:
        heads, size, epsilon = self.shape.heads, self.shape.head_size, self.key_norm.epsilon
        low, qkv, attended = map(emit.buffer, (self.query_down.matrix.rows, (heads + 1) * size, heads * size))
        low_norm, queries = RmsNorm(emit.vector(self.query_norm.weight), epsilon), Operand(qkv, size)
        both = emit.target(self.query_down, low), emit.target(self.key, qkv, heads * size)
        reading: list[Operation] = [
            Project("query, key", emit.source, both, 2, norm),
            Project("query", low, (emit.target(self.query, qkv),), 2, low_norm),
            Compute(Formula.PLAIN_NORM, (queries, queries), heads, epsilon),
        ]
        vectors = ABSENT, emit.vector(self.key_norm.weight), emit.vector(self.sinks)
        state = emit.state(self.shape, self.key)
        attend = Attend(qkv, attended, *state, emit.rope(self.rope), size**-0.5, epsilon, *vectors)
        if self.only_stores:
            assert not self.entries
            return Steps(
                [Project("key", emit.source, both[1:], 2, norm), attend._replace(only_stores=True)], []
            )
        if self.entries:
            reading += self.entries.operations(emit, norm)
            group, layer = self.entries.state(emit)
            attend = attend._replace(block=self.entries.shape.block, entry_group=group, entry_layer=layer)
        if self.indexer:
            reading += self.indexer.operations(emit, norm, low, low_norm)
            attend = attend._replace(chosen=self.indexer.choice.buffer(emit))
        back = self.rope._replace(frequencies=tuple(-frequency for frequency in self.rope.frequencies))
        reading += [attend, rotating(emit, back, attended, heads, size)]
        some, narrowed = emit.buffer(self.groups[0].matrix.width), emit.buffer(self.output.matrix.width)
        for at, target in enumerate(emit.targets(self.groups, narrowed)):
            width = self.groups[at].matrix.width
            reading += [
                elementwise(Formula.COPY, width, (some, 0), (attended, at * width)),
                Project("grouped output", some, (target,), share_rank=4),
            ]
        return Steps(
            reading, [Project("attention output", narrowed, (emit.target(self.output, emit.sink),), 3)]
        )
