"""A model's tensors, as a file is asked for them and as the planner sees them."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from ntx.gguf.tensor import TensorInfo


class Use(Enum):
    """The first three are read whole in every pass, and VRAM goes to them in this order."""

    HEAD = auto()
    MIXER = auto()
    FEED_FORWARD = auto()
    ROUTED = auto()  # a matrix for each expert, of which a row reads few
    LOOKED_UP = auto()  # one of its rows for each token
    TABLE = auto()  # a few rows for each token, of so many that it mostly stays on the drive
    VECTOR = auto()  # small, and held as floats beside the compute unit


EVERY_PASS = (Use.HEAD, Use.MIXER, Use.FEED_FORWARD)
FOLDED_SCALE = "matrix_scale"  # the role of a `.scale` tensor, which is applied with its matrix
TOKEN_EXPERTS = "token_experts"  # the role of the only tensor of whole numbers


class Weight(NamedTuple):
    tensor: TensorInfo
    use: Use
    layer: int | None = None


def used_as(use: Use, *tensors: TensorInfo | None) -> Iterator[Weight]:
    return (Weight(tensor, use) for tensor in tensors if tensor)


@dataclass(frozen=True)
class Slot:
    """A place for one tensor in a model of some family and size."""

    role: str
    layer: int | None
    short_name: str  # GGUF's, within the layer
    shape: tuple[int, ...]  # the row width comes first
    required: bool = True
    paired_head: int = 0  # the size of its heads, if RoPE turns their neighbouring rows together
    may_be_padded: bool = False  # with more rows
    exact: bool = False  # it is small, and stays in floats whatever its shape

    @property
    def name(self) -> str:
        return self.short_name if self.layer is None else f"blk.{self.layer}.{self.short_name}"

    def takes(self, shape: tuple[int, ...]) -> bool:
        if self.may_be_padded and len(shape) == 2:
            return shape[0] == self.shape[0] and self.shape[1] <= shape[1] < 1 << 31
        padding = (1,) * abs(len(self.shape) - len(shape))
        return self.shape == (*shape, *padding) or (*self.shape, *padding) == shape

    @property
    def is_matrix(self) -> bool:
        """Whether it may be quantised. All else is held as floats."""
        return (
            len(self.shape) > 1
            and not self.exact
            and self.role not in ("router", "convolution", "positions", "pooler", "scorer")
            and not self.role.endswith("_bias")
        )
