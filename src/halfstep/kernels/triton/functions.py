"""Device functions that several kernels share: dropout, activations and matmuls."""

import triton
import triton.language as tl

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def row_keys(seed: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """With `dropped`, this is the hash of cpu/csrc/dropout.h. A CUDA graph passes its seed in memory."""
    key = (tl.load(seed) if seed.dtype.is_ptr() else seed).to(tl.uint64)
    key += rows.to(tl.uint64) * 0x9E3779B97F4A7C15
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9
    key = (key ^ (key >> 27)) * 0x94D049BB133111EB
    return (key >> 32).to(tl.uint32)


@triton.jit
def dropped(values: tl.tensor, keys: tl.tensor, columns: tl.tensor, RATE: tl.constexpr) -> tl.tensor:
    bits = keys + columns.to(tl.uint32) * 0x9E3779B1
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return values * tl.where((bits >> 8) < int(RATE * 16777216), 0.0, 1 / (1 - RATE))


@triton.jit
def activated(x: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the activation and its slope. The compiler drops whichever is not used."""
    if NAME == "identity":
        y, slope = x, tl.full(x.shape, 1.0, tl.float32)
    elif NAME == "relu":  # NaN stays NaN, so that an overflow is noticed
        y, slope = tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)
    elif NAME == "squared_relu":
        y, slope = tl.where(x < 0, 0.0, x * x), tl.where(x > 0, 2 * x, 0.0)
    elif NAME == "sigmoid":
        y = tl.sigmoid(x)
        slope = y * (1 - y)
    elif NAME == "tanh":
        y = 2 * tl.sigmoid(2 * x) - 1
        slope = 1 - y * y
    elif NAME == "silu":
        gate = tl.sigmoid(x)
        y, slope = x * gate, gate * (1 + x * (1 - gate))
    elif NAME == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        y, slope = x * gate, gate + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:
        tl.static_assert(NAME == "gelu_tanh")
        gate = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        y, slope = x * gate, gate * (1 + x * (1 - gate) * 1.5957691216057308 * (1 + 0.134145 * x * x))
    return y, slope


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """Returns a @ b + total in fp32. The interpreter's bf16 arithmetic is wrong, so it gets fp32 factors."""
    if _IS_INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total)
