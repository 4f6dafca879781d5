"""Feed-forward networks: one for all tokens, or a few chosen from many."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from ntx.blocks.emitter import Emitter, Linear, Norm, Steps, append, elementwise, linear_weights
from ntx.blocks.operations import (
    ABSENT,
    Activation,
    Combine,
    Compute,
    Experts,
    Formula,
    Operand,
    Operation,
    Project,
    RmsNorm,
    Route,
    RoutedLayer,
    Routing,
)
from ntx.blocks.reader import MAYBE, NO, Presence, Reader
from ntx.blocks.weights import Use, Weight, used_as
from ntx.gguf.tensor import TensorInfo

SOFTMAX = Routing()
SILU, GELU, SQUARED_RELU = map(Activation, (Formula.SILU_PRODUCT, Formula.GELU_PRODUCT, Formula.SQUARED_RELU))
_SOFTMAX_GATING, _SIGMOID_GATING, SOFTPLUS_GATING = 1, 2, 4
LIMIT_KEYS = ("swiglu_clamp_exp", "swiglu_clamp_shexp")


def limited_silu(t: Reader, *, routed: bool) -> Activation:
    key = LIMIT_KEYS[not routed and f"{t.architecture}.{LIMIT_KEYS[1]}" in t.metadata]
    limit = t.own_factor(key)
    return Activation(Formula.LIMITED_PRODUCT, (limit, 0.0)) if limit else SILU


@dataclass(frozen=True)
class Mlp:
    gate: Linear
    up: Linear | None  # None: there is no gating, and `gate` is the only matrix before the activation
    down: Linear
    clamped: bool = False
    weigher: TensorInfo | None = None  # the result counts by the sigmoid of this times the input
    activation: Activation = SILU

    @classmethod
    def read(
        cls, t: Reader, suffix: str = "", inner: int | None = None, *, activation: Activation = SILU
    ) -> Self:
        return cls(
            *_read_parts(t, suffix, inner or t.count("feed_forward_length"), activation=activation),
            activation=activation,
        )

    @classmethod
    def read_gated_expert(cls, t: Reader) -> Self:
        inner = t.count("expert_shared_feed_forward_length", 0) or t.count("feed_forward_length")
        weigher = t.tensor("weigher", "ffn_gate_inp_shexp.weight", t.sizes.width)
        return cls(*_read_parts(t, "_shexp", inner), weigher=weigher)

    def weights(self) -> Iterator[Weight]:
        yield from linear_weights(Use.FEED_FORWARD, *filter(None, [self.gate, self.up, self.down]))
        yield from used_as(Use.VECTOR, self.weigher)

    def steps(self, emit: Emitter, norm: RmsNorm) -> Steps:
        inner = self.gate.matrix.rows
        gate = emit.buffer(inner)
        up = emit.buffer(inner) if self.up else gate
        both = (emit.target(self.gate, gate), *([emit.target(self.up, up)] if self.up else []))
        down = emit.target(self.down, emit.sink)
        # They are the largest matrices, and their input is small: the best for the CPU to share.
        reading: list[Operation] = [Project("gate, up", emit.source, both, share_rank=0, norm=norm)]
        if self.weigher:
            width = self.weigher.width
            operands = [
                Operand(up, inner),
                Operand(emit.source, width),
                emit.factors(self.weigher, width),
            ]
            if norm.vector != ABSENT:
                operands.append(Operand(ABSENT, width, vector=norm.vector))
            reading.append(Compute(Formula.LEARNED_GATE, tuple(operands), 1, norm.epsilon))
        if self.activation == SQUARED_RELU:
            return Steps(reading, [Project("down", gate, (down,), share_rank=1, squared_relu=True)])
        if self.activation != SILU:
            formula, constants = self.activation
            gating = elementwise(formula, inner, (gate, 0), (gate, 0), (up, 0))._replace(constants=constants)
            return Steps(reading, [gating, Project("down", gate, (down,), share_rank=1)])
        return Steps(reading, [Project("down", gate, (down,), share_rank=1, up=up, clamped=self.clamped)])


@dataclass(frozen=True)
class FusedMlp:
    gate_and_up: Linear
    down: Linear

    @classmethod
    def read(cls, t: Reader) -> Self:
        width, inner = t.sizes.width, t.count("feed_forward_length")
        return cls(t.linear("up", "ffn_up", width, 2 * inner), t.linear("down", "ffn_down", inner, width))

    def weights(self) -> Iterator[Weight]:
        return linear_weights(Use.FEED_FORWARD, self.gate_and_up, self.down)

    def steps(self, emit: Emitter, norm: RmsNorm) -> Steps:
        inner = self.down.matrix.width
        both, gated = emit.buffer(2 * inner), emit.buffer(inner)
        return Steps(
            [Project("gate, up", emit.source, (emit.target(self.gate_and_up, both),), 0, norm)],
            [
                elementwise(Formula.SILU_PRODUCT, inner, (gated, 0), (both, 0), (both, inner)),
                Project("down", gated, (emit.target(self.down, emit.sink),), share_rank=1),
            ],
        )


@dataclass(frozen=True)
class Routed:
    """`gate`, `up` and `down` have a matrix for each expert."""

    gate: Linear
    up: Linear | None  # as in Mlp
    down: Linear
    router: Linear
    active: int
    routing: Routing = SOFTMAX
    selection_bias: TensorInfo | None = None
    clamped: bool = False
    activation: Activation = SILU
    router_norm: Norm | None = None  # if not the experts'. Its weights are divided by the root of the width
    latent: tuple[Linear, ...] = ()  # into a narrower space that the experts work in, and out of it
    token_experts: TensorInfo | None = None  # each token's, so that the router only weighs them

    @classmethod
    def read(
        cls,
        t: Reader,
        routing: Routing = SOFTMAX,
        *,
        biases: Presence = NO,
        selection_bias: Presence = NO,
        clamped: bool = False,
        activation: Activation = SILU,
        fused: Presence = MAYBE,
        latent: int = 0,
    ) -> Self:
        """Gate and up may be `fused` in one tensor. `latent` is the experts' width, if not the model's."""
        experts = t.count("expert_count")
        width, inner = latent or t.sizes.width, t.sizes.ffn_width
        fused = fused if biases is NO and activation != SQUARED_RELU else NO
        up: Linear | None
        if both := t.maybe(fused, "gate_up", "ffn_gate_up_exps.weight", width, 2 * inner, experts):
            gate, up = map(Linear, both.halves())
            down = t.linear("down", "ffn_down_exps", inner, width, experts)
        else:
            own = replace(t, sizes=replace(t.sizes, width=width))
            gate, up, down = _read_parts(own, "_exps", inner, experts, bias=biases, activation=activation)
        shapes = {"down": (t.sizes.width, latent), "up": (latent, t.sizes.width)} if latent else {}
        return cls(
            gate,
            up,
            down,
            t.linear("router", "ffn_gate_inp", t.sizes.width, experts, bias=biases),
            t.sizes.active_experts,
            routing,
            t.maybe(selection_bias, "selection_bias", "exp_probs_b.bias", experts),
            clamped,
            activation,
            latent=tuple(t.linear("latent", f"ffn_latent_{at}", *shape) for at, shape in shapes.items()),
        )

    def weights(self) -> Iterator[Weight]:
        yield from linear_weights(Use.ROUTED, *filter(None, [self.gate, self.up, self.down]))
        yield from linear_weights(Use.FEED_FORWARD, *self.latent)
        yield from linear_weights(Use.VECTOR, self.router)
        yield from used_as(
            Use.VECTOR,
            self.selection_bias,
            self.token_experts,
            self.router_norm.weight if self.router_norm else None,
        )

    def steps(self, emit: Emitter, norm: RmsNorm) -> Steps:
        if not self.latent:
            return self._steps(emit, norm, emit.source, emit.sink, norm, clears=emit.overwrites)
        into, out_of = self.latent
        source, sink = emit.buffer(into.matrix.rows), emit.buffer(into.matrix.rows)
        reading, adding = self._steps(emit, norm, source, sink, RmsNorm(), clears=True)
        return Steps(
            [Project("into latent", emit.source, (emit.target(into, source),), 4, norm), *reading],
            [*adding, Project("out of latent", sink, (emit.target(out_of, emit.sink),), share_rank=4)],
        )

    def _steps(
        self, emit: Emitter, norm: RmsNorm, source: int, sink: int, own_norm: RmsNorm, *, clears: bool
    ) -> Steps:
        parts, experts = (self.gate, self.up, self.down), self.router.matrix.rows
        inner, width = self.down.matrix.width, self.gate.matrix.width
        gates = emit.buffer(self.active * inner)
        described = RoutedLayer(
            source,
            sink,
            own_norm,
            experts,
            self.active,
            self.down.matrix.width,
            self.routing,
            emit.vector(self.router.matrix),
            emit.vector(self.router.bias),
            emit.vector(self.selection_bias),
            tuple(emit.matrix(part.matrix) if part else ABSENT for part in parts),
            tuple(emit.vector(part.bias if part else None) for part in parts),
            (gates, emit.buffer(self.active * inner) if self.up else gates, emit.buffer(self.active * width)),
            self.clamped,
            self.activation,
            emit.stream_norm(self.router_norm, width**0.5) if self.router_norm else norm,
            emit.source,
            emit.vector(self.token_experts),
        )
        layer = append(emit.program.routed, described)
        clearing = [elementwise(Formula.CLEAR, width, (sink, 0))] if clears else []
        return Steps([Route(layer), *clearing, Experts(layer)], [Combine(layer)])


ROUTING_KEYS = ("expert_count", "expert_weights_scale")
STATED_ROUTING_KEYS = (
    *ROUTING_KEYS,
    "expert_gating_func",
    "expert_weights_norm",
    "expert_group_count",
    "expert_group_used_count",
)


def stated_routing(t: Reader, *, sigmoid: bool = True) -> Routing:
    """For the families whose files spell it out. `sigmoid` holds for a file that does not name its scores."""
    gating = t.count("expert_gating_func", 0) or (_SIGMOID_GATING if sigmoid else _SOFTMAX_GATING)
    t.require(
        gating in (_SOFTMAX_GATING, _SIGMOID_GATING, SOFTPLUS_GATING),
        f"its experts have the unknown gating {gating}",
    )
    groups = t.count("expert_group_count", 0) or 1
    kept, (experts, active) = (
        t.count("expert_group_used_count", 0) or groups,
        (t.sizes.experts, t.sizes.active_experts),
    )
    t.require(
        kept <= groups and experts % groups == 0 and active <= experts // groups * kept,
        f"it takes {active} of {experts} experts from {kept} of {groups} groups",
    )
    scale = t.factor("expert_weights_scale") or 1.0
    return Routing(
        gating == _SIGMOID_GATING,
        t.flag("expert_weights_norm"),
        scale,
        groups,
        kept,
        gating == SOFTPLUS_GATING,
    )


def _read_parts(
    t: Reader, suffix: str, inner: int, *experts: int, bias: Presence = NO, activation: Activation = SILU
) -> tuple[Linear, Linear | None, Linear]:
    if activation == SQUARED_RELU:
        up = t.linear("up", f"ffn_up{suffix}", t.sizes.width, inner, *experts)
        return up, None, t.linear("down", f"ffn_down{suffix}", inner, t.sizes.width, *experts)
    return (
        t.linear("gate", f"ffn_gate{suffix}", t.sizes.width, inner, *experts, bias=bias),
        t.linear("up", f"ffn_up{suffix}", t.sizes.width, inner, *experts, bias=bias),
        t.linear("down", f"ffn_down{suffix}", inner, t.sizes.width, *experts, bias=bias),
    )
