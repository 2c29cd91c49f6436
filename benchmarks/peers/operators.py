"""Where a rank's timed epoch goes, by kind of operator."""

from collections import Counter

from torch.profiler import profile

# By a part of the operator's name. The first that matches counts.
KINDS = {
    "attention": ("attention", "bmm"),
    "matrix products": ("mm",),
    "copies and fills": ("copy_", "::cat", "fill_", "zero_"),
    "other operators": ("",),
}
REST = "waiting and Python"


def shares(profiler: profile, seconds: float) -> dict[str, float]:
    """Of the host's time, so that on a GPU they show launches and not kernels."""
    spent: Counter[str] = Counter()
    for event in profiler.key_averages():
        if event.key.startswith("aten::"):
            kind = next(kind for kind, parts in KINDS.items() if any(part in event.key for part in parts))
            spent[kind] += event.self_cpu_time_total / 1e6 / seconds
    return {kind: spent[kind] for kind in KINDS} | {REST: 1 - spent.total()}
