"""Where a rank's timed epoch goes, by kind of operator."""

from collections import Counter

from torch.profiler import DeviceType, profile

# By a part of the operator's name. The first that matches counts.
KINDS = {
    "attention": ("attention", "bmm"),
    "matrix products": ("mm",),
    "copies and fills": ("copy_", "::cat", "fill_", "zero_"),
    "other operators": ("",),
}
REST = "waiting and Python"
_LISTED_KERNELS, _NAME_LENGTH = 20, 90


def shares(profiler: profile, seconds: float) -> dict[str, float]:
    """Of the host's time, so that on a GPU they show launches and not kernels."""
    spent: Counter[str] = Counter()
    for event in profiler.key_averages():
        if event.key.startswith("aten::"):
            kind = next(kind for kind, parts in KINDS.items() if any(part in event.key for part in parts))
            spent[kind] += event.self_cpu_time_total / 1e6 / seconds
    return {kind: spent[kind] for kind in KINDS} | {REST: 1 - spent.total()}


def kernels(profiler: profile, seconds: float) -> dict[str, float]:
    """The shares of the time that a GPU's costliest kernels take, or on a CPU its operators, and what is left."""
    # A named range, such as the optimizer's step, covers kernels that are counted by themselves.
    events = [event for event in profiler.key_averages() if not event.is_user_annotation]
    on_gpu = [(event.key, event.self_device_time_total) for event in events if event.device_type == DeviceType.CUDA]
    spent: Counter[str] = Counter()
    for name, microseconds in on_gpu or [(event.key, event.self_cpu_time_total) for event in events]:
        spent[name[:_NAME_LENGTH]] += microseconds / 1e6 / seconds
    listed = dict(spent.most_common(_LISTED_KERNELS))
    return listed | {"all others": spent.total() - sum(listed.values()), "none": 1 - spent.total()}
