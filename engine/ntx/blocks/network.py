"""A whole model, whatever its family and whatever file it came from."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ntx.blocks.draft_head import DraftHead
from ntx.blocks.emitter import Emitter, append
from ntx.blocks.head import Ending, Merged, capping, ending_weights, head_operations
from ntx.blocks.operations import (
    ABSENT,
    LASTING,
    Attend,
    Buffer,
    Compute,
    Delta,
    Embed,
    Formula,
    KvShape,
    LookUp,
    Operand,
    Operation,
    Pool,
    Program,
)
from ntx.blocks.pooling import Pooling
from ntx.blocks.residual import Layer
from ntx.blocks.streams import Mixer
from ntx.blocks.weights import EVERY_PASS, Use, Weight
from ntx.errors import ModelError
from ntx.gguf.tensor import TensorInfo

_Kind = TypeVar("_Kind")


@dataclass(frozen=True)
class Scales:
    embedding: float = 1.0
    attention: float | None = None  # None: one over the root of the head size
    residual: float = 1.0  # on what each block adds
    logit_divisor: float = 1.0
    logit_cap: float = 0.0  # that they approach along a tanh; 0 for none


@dataclass(frozen=True)
class Network:
    """Its tensors have been checked against its settings."""

    name: str
    architecture: str
    paths: tuple[Path, ...]
    trained_context: int
    embedding: TensorInfo
    layers: tuple[Layer, ...]
    output_norm: Ending
    output: TensorInfo  # the same tensor as `embedding` when they are tied, and with pooling
    scales: Scales = Scales()
    draft_head: DraftHead | None = None
    entrance: Layer = ()  # between the embedding and the first layer

    @property
    def vocab_size(self) -> int:
        return self.embedding.rows

    @property
    def pooling(self) -> Pooling | None:
        """A model that has it gives no logits."""
        return self.output_norm if isinstance(self.output_norm, Pooling) else None

    def require_logits(self) -> None:
        if self.pooling:
            made_for = "reranks documents" if self.pooling.scorer else "embeds texts"
            raise ModelError(
                f"{self.name} {made_for}, and writes none. Use it through `ntx serve` or the Python library."
            )

    @property
    def sees_both_ways(self) -> bool:
        """Whether a pass has to take a sequence whole."""
        return any(state.both_ways for state in self.program.groups)

    @functools.cached_property
    def weights(self) -> tuple[Weight, ...]:
        """Each tensor once, in the order of a pass, with an embedding that is not the head last."""
        in_layers: dict[TensorInfo, Weight] = {}
        for weight in self._weights_as_run():
            in_layers.setdefault(weight.tensor, weight)
        head = [] if self.pooling else [Weight(self.output, Use.HEAD)]
        looked_up = [] if head and self.embedding == self.output else [Weight(self.embedding, Use.LOOKED_UP)]
        drafting = self.draft_head.weights() if self.draft_head else ()
        return (
            *(weight for part in self.entrance for weight in part.weights()),
            *in_layers.values(),
            *ending_weights(self.output_norm),
            *head,
            *(weight._replace(layer=len(self.layers)) for weight in drafting),
            *looked_up,
        )

    def _weights_as_run(self) -> Iterator[Weight]:
        for index, layer in enumerate(self.layers):
            yield from (weight._replace(layer=index) for part in layer for weight in part.weights())

    @functools.cached_property
    def _runs(self) -> Counter[TensorInfo]:
        return Counter(weight.tensor for weight in self._weights_as_run())

    def runs(self, tensor: TensorInfo) -> int:
        """How many times a pass uses it. `layers` has a layer that is repeated once for each time."""
        return self._runs.get(tensor, 1)

    def tensors(self, *uses: Use) -> list[TensorInfo]:
        """Those of the first use, then those of the next."""
        return [weight.tensor for use in uses for weight in self.weights if weight.use is use]

    def by_layer(self, *uses: Use) -> dict[int, list[TensorInfo]]:
        """Layers without such weights are left out."""
        layers: dict[int, list[TensorInfo]] = {}
        for weight in self.weights:
            if weight.use in uses and weight.layer is not None:
                layers.setdefault(weight.layer, []).append(weight.tensor)
        return layers

    @property
    def states(self) -> dict[KvShape, int]:
        """How many layers attend to state of each shape."""
        groups = [step.group for step in self.own(Attend) if not step.only_stores]
        return Counter(self.program.groups[at] for at in groups + [step.group for step in self.own(Pool)])

    @functools.cached_property
    def recurrent_bytes(self) -> int:
        """Of one sequence's state."""
        matrices = sum(
            step.value_heads * step.head_size * (step.value_size or step.head_size)
            for step in self.own(Delta)
        )
        return 4 * (matrices + sum(track.back * track.width for track in self.program.tracks))

    @functools.cached_property
    def lasting_row_bytes(self) -> int:
        """What a row carries from one layer to the next."""
        return 4 * sum(at.width for at in self.program.buffers if at.scope == LASTING and not at.logit_rows)

    @functools.cached_property
    def guesses_in_chains(self) -> bool:
        """Whether it takes a token's neighbours from the slots beside its own, which rules trees out."""
        by_position = any(group.is_index or group.biased or group.listed for group in self.program.groups)
        return by_position or any(step.multipliers for step in self.own(LookUp))

    @property
    def layers_stand_alone(self) -> bool:
        """Whether each needs nothing but the stream, so that a pass may run any of them."""
        shares_state = any(step.only_reads or step.chosen != ABSENT for step in self.own(Attend))
        mixes_layers = any(step.formula is Formula.DEPTH_MIX for step in self.own(Compute))
        return not (self.own(LookUp) or shares_state or mixes_layers)

    @property
    def routed_layers(self) -> int:
        """With the drafting head's."""
        return len(self.program.routed)

    def own(self, kind: type[_Kind]) -> list[_Kind]:
        """The operations of a kind in one of the model's passes."""
        return [
            step for step in self.program.operations[: self.program.draft_start] if isinstance(step, kind)
        ]

    @property
    def experts(self) -> int:
        """In each routed layer."""
        return self.program.routed[0].experts if self.routed_layers else 0

    @property
    def active_experts(self) -> int:
        return self.program.routed[0].active if self.routed_layers else 0

    @functools.cached_property
    def program(self) -> Program:
        streams = self.output_norm.streams if isinstance(self.output_norm, Mixer | Merged) else 1
        matrices = self.tensors(*EVERY_PASS, Use.ROUTED, Use.LOOKED_UP, Use.TABLE)
        emit = Emitter(matrices, streams * self.embedding.width, self.scales.residual)
        program, operations = emit.program, emit.program.operations
        operations += self._embedding_operations(emit, streams)
        operations += (step for part in self.entrance for step in part.operations(emit))
        for layer in self.layers:
            program.layer_starts.append(len(operations))
            for residual in layer:
                operations += residual.operations(emit)
        program.layer_starts.append(len(operations))
        program.logits = append(program.buffers, Buffer(self.vocab_size, LASTING, logit_rows=True))
        operations += head_operations(emit, self.output_norm, self.output, self.scales.logit_divisor)
        operations += capping(emit, self.vocab_size, self.scales.logit_cap)
        following, drafting = (
            self.draft_head.operations(emit, self.embedding, self.output_norm, self.output)
            if self.draft_head
            else ([], [])
        )
        operations += following
        program.draft_start = len(operations)
        operations += drafting
        return program

    def _embedding_operations(self, emit: Emitter, streams: int) -> list[Operation]:
        width, scale = self.embedding.width, self.scales.embedding / self.scales.residual
        if streams == 1:
            return [Embed(emit.matrix(self.embedding), emit.stream, scale)]
        emit.scope += 1
        embedded = emit.buffer(width)
        copies = Operand(emit.stream, width), Operand(embedded, width, shared=True)
        return [Embed(emit.matrix(self.embedding), embedded, scale), Compute(Formula.COPY, copies, streams)]

    def with_tensors(self, replacements: Mapping[TensorInfo, TensorInfo]) -> "Network":
        swapped: Network = _swapped(self, replacements)
        return swapped


def _swapped(part: Any, replacements: Mapping[TensorInfo, TensorInfo]) -> Any:
    if isinstance(part, TensorInfo):
        return replacements.get(part, part)
    if type(part) is tuple:
        return tuple(_swapped(each, replacements) for each in part)
    if dataclasses.is_dataclass(part) and not isinstance(part, type):
        fields = {at.name: _swapped(getattr(part, at.name), replacements) for at in dataclasses.fields(part)}
        return dataclasses.replace(part, **fields)
    return part
