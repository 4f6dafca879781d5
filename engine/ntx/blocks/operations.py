"""What the native engine runs: a flat list of coarse, already fused operations over numbered buffers.

Matrices, vectors, buffers and the rest are named by their places in a Program's lists.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from ntx.gguf.tensor import TensorInfo

ABSENT = -1
LASTING = 0
MOST_TARGETS = 3
TAPS = 4  # the tokens that a convolution spans
INDEX_BLOCK = 4  # the tokens that an indexer chooses together


class Buffer(NamedTuple):
    """Floats for each row of a pass."""

    width: int
    scope: int  # buffers of different scopes share their memory, except for those that are LASTING
    logit_rows: bool = False  # it has only the rows that want logits


class Vector(NamedTuple):
    tensor: TensorInfo
    divisor: float = 1.0


class RmsNorm(NamedTuple):
    vector: int = ABSENT
    epsilon: float = 0.0


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # radians per position of each rotated pair, with any scaling applied
    magnitude: float  # YaRN's factor on cos and sin; otherwise 1
    split_halves: bool  # pairs are (i, i + pairs), not (2i, 2i + 1)
    shift: int = 0  # added to each position
    # The magnitude grows by this times ln(1 + the whole periods before the position).
    growth: float = 0.0
    period: int = 0
    smooth: bool = False  # parts of a period count too, from the end of the first on


class KvShape(NamedTuple):
    """Paged state. The layers of one shape form a group."""

    heads: int
    kv_heads: int
    head_size: int
    window: int = 0  # the keys that a row sees, its own included; 0 for all
    gated: bool = False  # in the input, each query is followed by its gate
    sparse: bool = False  # a row sees only what the last Select chose
    is_index: bool = False  # it holds an indexer's keys, each as a "key" and a "value" of half the size
    latent: bool = False  # the keys serve as values too, and RoPE turns their ends
    both_ways: bool = False  # a row sees later ones too, so a pass takes a sequence whole
    biased: bool = False  # scores get a bias by distance
    listed: bool = False  # latent keys, of which a row sees those that its Attend lists
    block: int = 0  # if set, it is an index with one entry for so many tokens, which Pool makes
    # For predictions: the most keys or entries that a row reads, and for entries with how many heads.
    budget: int = 0
    readers: int = 0

    def seen(self, depth: float) -> float:
        """How many keys or entries a row reads after so many tokens."""
        within = min(depth, self.window or depth) / (self.block or 1)
        return min(within, self.budget or within)

    @property
    def token_values(self) -> int:
        """That a layer stores."""
        return (1 if self.latent else 2) * self.kv_heads * self.head_size

    @property
    def first_key(self) -> int:
        """In the input of an Attend."""
        return self.heads * self.head_size * (1 + self.gated)


class Routing(NamedTuple):
    """How a router's logits become choices and their weights."""

    sigmoid: bool = False  # scores are each logit's sigmoid, not their softmax
    normalised: bool = True  # a row's weights are divided by their sum
    scale: float = 1.0
    # The experts are cut into so many groups. A row chooses from those whose best two score highest.
    groups: int = 1
    kept_groups: int = 1
    softplus: bool = False  # scores are the root of each logit's softplus


class Embed(NamedTuple):
    matrix: int
    out: int
    scale: float


class Position(NamedTuple):
    """Looks up learned positions: row `position // stride` of a vector's rows, counted round and round."""

    vector: int
    out: int
    stride: int = 1


class Target(NamedTuple):
    matrix: int
    rows: int
    out: int
    column: int = 0
    bias: int = ABSENT
    accumulate: bool = False


@dataclass(frozen=True)
class Heads:
    """Makes a matrix one for each head, which multiplies `width` floats of the input from `column` on."""

    count: int = 0
    width: int = 0
    column: int = 0
    input_step: int = 0  # from head to head
    output_step: int = 0


class Project(NamedTuple):
    """Up to three matrices times one input. This is what is streamed, cut by rows and shared with the CPU."""

    name: str  # in traces
    input: int
    targets: tuple[Target, ...]
    share_rank: int  # the CPU's share is packed into the lowest, since each projection costs a hand-over
    norm: RmsNorm = RmsNorm()
    up: int = ABSENT  # the input is a gate, and what is multiplied is SiLU(gate) * up
    clamped: bool = False  # with both clamped, a steeper sigmoid, and one added to `up`
    heads: Heads = Heads()
    silu: bool = False  # what is multiplied is SiLU(input), with no `up`
    squared_relu: bool = False  # or max(input, 0) ** 2


class Attend(NamedTuple):
    """Normalises and rotates the heads, stores keys and values, and attends."""

    qkv: int
    out: int
    group: int
    layer: int  # within the group
    rope: int
    scale: float
    norm_epsilon: float
    query_norm: int
    key_norm: int
    sinks: int
    only_stores: bool = False
    only_reads: bool = False  # the keys and values that an earlier layer has stored
    # For a biased shape: buffers with each head's sink and state, and a vector with a row for each distance.
    row_sinks: int = ABSENT
    bias_states: int = ABSENT
    bias_table: int = ABSENT
    # For a listed one. With entries, a row sees its window and the entries of whole blocks. Without, it sees
    # the keys of whole blocks and of its own. It sees all blocks unless a Choose has written to `chosen`.
    block: int = 0
    chosen: int = ABSENT
    entry_group: int = ABSENT
    entry_layer: int = 0


class Pool(NamedTuple):
    """Stores an entry for each block of tokens that ends. The track has their values, then their scores."""

    track: int
    out: int  # scratch
    group: int
    layer: int
    biases: int  # of the scores, for each place in a block
    rope: int
    norm: RmsNorm


class Choose(NamedTuple):
    """An indexer over entries. It lists as many of the best as `out` is wide."""

    queries: int
    weights: int  # of each query's positive products
    out: int
    group: int
    layer: int


class Select(NamedTuple):
    """An indexer. It stores a key, and chooses the blocks whose mean keys its queries score highest."""

    qk: int  # the queries, the key, and room for another
    group: int
    layer: int
    heads: int
    budget: int  # of whole blocks. A row's own unfinished block comes on top
    query_rope: int
    key_rope: int
    query_norm: int
    key_norm: int
    norm_epsilon: float


class LookUp(NamedTuple):
    """Hashes a token with those before it, and joins the rows of a table that its heads find.

    Without multipliers, there is one head, which takes the token's own row.
    """

    matrix: int
    out: int
    end_token: int  # stands for all that is before it, and before the sequence
    multipliers: tuple[int, ...]  # the newest token's first
    starts: tuple[int, ...]  # of each head's rows. Those for two tokens come first
    sizes: tuple[int, ...]
    scale: float = 1.0


class Operand(NamedTuple):
    """`size` floats of a buffer's row, or of a vector, for each part of a Compute."""

    buffer: int
    size: int
    column: int = 0
    shared: bool = False  # all parts have the same floats
    gap: int = 0  # between those of two parts
    vector: int = ABSENT

    @property
    def step(self) -> int:
        return 0 if self.shared else self.size + self.gap


class Formula(IntEnum):
    """Of the operands (out, x, y, z, ...). `norm` divides by the root of the mean square.

    p and q are the constants.
    """

    COPY = 0  # out = x
    NORM = 1  # out = norm(x) * y
    SIGMOID_GATE = 2  # out *= sigmoid(x)
    NORM_AND_SILU_GATE = 3  # out = norm(out) * y * silu(x)
    NORM_AND_SIGMOID_GATE = 4  # out = norm(out) * y * sigmoid(x)
    LEARNED_GATE = 5  # out *= sigmoid(x . y). With z, x stands for norm(x) * z
    MIX = 6  # out = the sum of the runs of y * sigmoid(z); x = 0
    INJECT = 7  # out += 2 * sigmoid(y) * x
    # With three more, a to c: g = sigmoid(the signed root of (norm(x) * a) . (norm(y) * b) / sqrt(size));
    # x += g * z; out = norm(g * z) * c
    KEYED_GATE = 8
    CLEAR = 9  # out = 0
    PLAIN_NORM = 10  # out = norm(x)
    ADD_NORM = 11  # out += norm(x) * y
    SILU_PRODUCT = 12  # out = silu(x) * y
    GELU_PRODUCT = 13  # out = gelu(x) * y
    CAP = 14  # out = epsilon * tanh(out / epsilon). Its buffer may be the logits
    TIMES = 15  # out *= x, which is one float
    ADD = 16  # out += x
    LAYER_NORM = 17  # out = norm(out - its mean) * x + y
    EXACT_GELU = 18  # out = gelu(x), without the approximation by tanh
    CAPPED_PRODUCT = 19  # out = p * tanh(x / p) * sigmoid(x) * q * tanh(y / q)
    LIMITED_PRODUCT = 20  # out = silu(x) * y, with x at most p and y within p
    SQUARED_RELU = 21  # out = max(x, 0) ** 2
    CLIP = 22  # out *= any x; then its length is cut to p
    ROTATE = 23  # turns out's neighbouring pairs by the row's rotations
    # out = the mean of the norms of x and any runs of z, under the softmax of their products with y
    DEPTH_MIX = 24
    MESSAGE_GATE = 25  # with one more, a: out = (1 - tanh(a)) * x + tanh(z) * y
    SKIP_GATE_NORM = 26  # with one more, a, for each head: out = norm((out + a * x) * silu(y)) * z
    DECAY = 27  # out = exp(p * sigmoid(-y * (out + x))) or, without p, exp(y * softplus(out + x))
    # Four streams, in x. out = weights of the logits out / rms(x) * y + z, with floor p and q Sinkhorn rounds
    STREAM_WEIGHTS = 28
    GATHER = 29  # out = the streams in x by the weights y, or their mean; any z = 0
    SPREAD = 30  # the streams in out take x and one another by the weights y


class Activation(NamedTuple):
    """What makes the input of a down matrix. With SQUARED_RELU, there is one matrix before it and not two."""

    formula: Formula = Formula.SILU_PRODUCT
    constants: tuple[float, float] = (0.0, 0.0)


class Compute(NamedTuple):
    """A formula, applied to each part of each row."""

    formula: Formula
    operands: tuple[Operand, ...]
    parts: int = 1
    epsilon: float = 0.0
    rope: int = ABSENT  # if set, x is the cosine of the row's first rotation in it
    constants: tuple[float, float] = (0.0, 0.0)


class Track(NamedTuple):
    """Floats that outlast a pass: a guess's until it is accepted, and the last `back` tokens'."""

    buffer: int
    width: int
    back: int
    column: int = 0


class Convolve(NamedTuple):
    """SiLU of a causal convolution of each channel. Without weights: the track of the token before."""

    track: int
    weights: int
    out: int
    column: int = 0
    dilation: int = 1
    accumulate: bool = False
    bias: int = ABSENT
    row_taps: int = ABSENT  # a buffer that adds to the weights: for each head, the newest token's tap first
    linear_scale: float = 0.0  # if set, no SiLU: the token itself is added, and the sum multiplied by this


class Rule(IntEnum):
    """What follows the room for two gates of each head in a Delta's track."""

    DELTA = 0  # the queries, keys and values
    BY_CHANNEL = 1  # the same, then each key's decays. The second gate is idle
    SCAN = 2  # the values, keys and queries. A head's one gate is its step, and nothing is corrected


class Delta(NamedTuple):
    """The gated delta rule, or one of its kin: each head has a matrix that every token fades and adds to."""

    track: int
    out: int
    key_heads: int
    value_heads: int
    head_size: int
    grouped: bool  # the value heads of one key head are adjacent, and so are their gates. Or they take turns
    decay_rates: int
    step_biases: int
    epsilon: float
    value_size: int
    kind: Rule = Rule.DELTA


class Keep(NamedTuple):
    """Writes one or two tracks to the state, after all that reads them there."""

    tracks: tuple[int, ...]


class RoutedLayer(NamedTuple):
    input: int
    out: int
    norm: RmsNorm
    experts: int
    active: int
    ffn_width: int
    routing: Routing
    router: int
    router_bias: int
    selection_bias: int  # counts in choosing experts, but not in weighing them
    matrices: tuple[int, ...]  # gate, up and down, as in the next two
    biases: tuple[int, ...]
    buffers: tuple[int, ...]
    clamped: bool
    activation: Activation
    router_norm: RmsNorm
    router_input: int
    token_experts: int = ABSENT  # a vector that names each token's experts, so the router only weighs them


class Route(NamedTuple):
    """Scores a RoutedLayer's experts. What stands between its three steps runs while the host works."""

    layer: int


class Experts(NamedTuple):
    layer: int


class Combine(NamedTuple):
    layer: int


Operation = (
    Embed
    | Position
    | Project
    | Attend
    | Select
    | Pool
    | Choose
    | LookUp
    | Compute
    | Convolve
    | Delta
    | Keep
    | Route
    | Experts
    | Combine
)


@dataclass
class Program:
    matrices: list[TensorInfo]  # in file order, which is the order that they are loaded in
    vectors: list[Vector] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    ropes: list[Rope] = field(default_factory=list)
    groups: list[KvShape] = field(default_factory=list)
    routed: list[RoutedLayer] = field(default_factory=list)
    tracks: list[Track] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    layer_starts: list[int] = field(default_factory=list)  # and then where the head starts
    draft_start: int = 0  # from here on, the operations are a pass through the drafting head
    stream: int = 0
    logits: int = 0
