"""A Triton kernel for cross-entropy and its gradient. Importing this module needs Triton.

The kernel is faster than PyTorch's operators because it reads and writes only 6 bytes per logit. PyTorch's operators
move about 30 bytes per logit, which makes the loss as slow as the output head's matrix products.
"""

import triton
from triton import language as tl

BLOCK, WARPS = 8192, 16


@triton.jit  # type: ignore[untyped-decorator]
def cross_entropy_rows(  # type: ignore[no-untyped-def]
    logits,
    targets,
    weights,
    losses,
    likeliest,
    gradient,
    width: tl.constexpr,
    smoothing: tl.constexpr,
    block: tl.constexpr,
):
    """Compute each row's weighted cross-entropy, its most likely token and its gradient.

    One Triton program handles one row. The results are written to `losses`, `likeliest` and `gradient`. `weights` and
    `gradient` may be None.
    """
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    # Start from a finite maximum, so that a block of only -inf logits does not produce NaN.
    top, mass, total = -3e38, 0.0, 0.0
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        values = tl.load(logits + columns, columns < width, -float("inf")).to(tl.float32)
        higher = tl.maximum(top, tl.max(values))
        mass = mass * tl.exp(top - higher) + tl.sum(tl.exp(values - higher))
        top = higher
        if smoothing > 0:
            total += tl.sum(tl.where(columns < width, values, 0.0))

    target, log_mass, weight = tl.load(targets + row), tl.log(mass), 1.0
    if weights is not None:
        weight = tl.load(weights + row).to(tl.float32)
    loss = (1 - smoothing) * (log_mass - (tl.load(logits + target).to(tl.float32) - top))
    if smoothing > 0:
        loss += smoothing * (log_mass - (total / width - top))
    tl.store(losses + row, weight * loss)

    first = tl.full([block], width, tl.int32)
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        values = tl.load(logits + columns, columns < width, -float("inf")).to(tl.float32)
        first = tl.minimum(first, tl.where(values == top, columns, width))
        if gradient is not None:
            target_probability = tl.where(columns == target, 1 - smoothing, 0.0) + smoothing / width
            slope = weight * (tl.exp(values - top - log_mass) - target_probability)
            tl.store(gradient + row * width + columns, slope, columns < width)
    tl.store(likeliest + row, tl.min(first))
