"""A chunk of a stream through all the layers of a cache-aware Conformer, as a single operation.

A chunk has so few frames that Python would take longer than the matmuls. The reference implementation is the
model's own forward pass.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from halfstep.config.layers import AttentionContext
from halfstep.kernels.attention import RelativePositions
from halfstep.kernels.backend import operation


class LayerWeights(NamedTuple):
    norms: Sequence[Tensor | None]
    """The gain and the bias of each layer norm, in the order of their use. The convolution's may be None."""
    relative: RelativePositions | None
    """Its positions reach as far as the left context and a chunk together."""
    taps: Tensor
    """The depthwise convolution as [kernel + 1, width], with its bias last."""
    matrices: Sequence[object]
    """The prepacked weights of the eight linear layers, in the order of their use."""


@operation("cpu")
def fuse_conformer(
    like: Tensor, layers: Sequence[LayerWeights], heads: int, context: AttentionContext, eps: float
) -> Callable[[Tensor], Tensor] | None:
    """Returns a function of a stream's next whole chunks, or None if no back end has a kernel for it."""
    return None
