"""Predict the memory of training on one device or under DDP.

This module also has the base class and the data classes that the predictions for ZeRO build on.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ds_toolkit.compat.torch.cuda_allocator import can_pin_exact_sizes
from ds_toolkit.config.strategy import Strategy, state_width
from ds_toolkit.planner.tracing.outline import Weight
from ds_toolkit.planner.tracing.timeline import Share

PARTS = ("parameters", "gradients", "optimizer", "activations", "loss", "buffers")
# An 8-bit optimizer keeps 32-bit state for embeddings, and for tensors with fewer elements than this.
_LEAST_IN_EIGHT_BITS = 4096
# A width is a number of bytes per element. Gradients are summed and exchanged in fp32, whatever the weights' dtype.
GRADIENT_WIDTH = 4
# DeepSpeed computes each gradient's norm from a copy in fp64.
NORM_WIDTH = 8
# DeepSpeed's defaults for these keys of `zero_optimization`.
_DEFAULTS = {
    "reduce_bucket_size": 5e8,
    "stage3_param_persistence_threshold": 1e5,
    "stage3_prefetch_bucket_size": 5e7,
    "stage3_max_live_parameters": 1e9,
    "stage3_max_reuse_distance": 1e9,
    "sub_group_size": 1e9,
}


@dataclass
class Tally:
    """Counts a device's bytes in use by category, such as parameters or gradients, and records the total's peak."""

    held: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    total: float = 0.0
    peak: float = 0.0
    at_peak: dict[str, float] = field(default_factory=dict)

    def add(self, part: str, size: float) -> None:
        self.held[part] += size
        self.total += size
        if self.total > self.peak:
            self.peak, self.at_peak = self.total, dict(self.held)

    def set(self, part: str, size: float) -> None:
        self.add(part, size - self.held[part])

    def add_temporary(self, part: str, size: float) -> None:
        self.add(part, size)
        self.add(part, -size)


class Teacher(NamedTuple):
    """The size of distillation's teacher model, which runs a forward pass before each optimizer step."""

    weight_bytes: int
    head_bytes: int
    # The teacher's FLOPs per token, divided by the student's.
    relative_work: float


class Sampling(NamedTuple):
    """The sizes from which the planner predicts one rank's memory and time for sampling completions."""

    # The next five fields describe one batch of sampling. Of its prompts' tokens, one pass reads `prefill_tokens`.
    prompt_tokens: int
    prefill_tokens: int
    prompt_length: int
    sequences: int
    new_tokens: int
    batches: int
    # The key-value cache, with a hybrid's recurrent states, after the prompts have been read, and after the last token.
    prompt_cache_bytes: int
    cache_bytes: int
    # The logits, and the copies that sampling makes of them.
    score_bytes: int
    reward_model_bytes: int
    # The value of --ds3_gather_for_generation.
    gathers: bool | None
    # Whether a copy of the initial trained weights is kept, as the reference for the KL term.
    keeps_start: bool
    # The number of optimizer steps that train on one rollout.
    steps: int

    def as_rows(self, tokens: int) -> list[tuple[int, int]]:
        """Return the sizes of rows that hold so many tokens of the prompts."""
        count = -(-tokens // self.prompt_length)
        return [(tokens // count, 0)] * count


@dataclass(frozen=True)
class Setup:
    """The strategy and the training options from which the planner predicts a step's memory use and speed."""

    strategy: Strategy
    # The resolved `zero_optimization` block.
    zero: dict[str, Any]
    optim: str
    # The number of ranks that hold the same weights, through data parallelism or sequence parallelism.
    replicas: int
    on_gpus: bool
    ddp_keeps_buckets: bool
    # Whether ZeRO exchanges gradients once per step, instead of once per micro-batch.
    coalesces: bool
    # For a mixture of experts: whether the load-balancing loss is on, and how many experts each token is routed to.
    balances: bool
    experts_per_token: int
    # The fraction of the blocks that activation checkpointing recomputes.
    recomputed_share: float
    # The number of additional forward passes that the task runs over each step's rows.
    extra_passes: int
    teacher: Teacher | None
    sampling: Sampling | None
    autocasts: bool
    offloads_activations: bool
    # The number of key-value heads, divided by the number of query heads.
    key_share: float
    # The elements of one token's keys and values in all layers, as the prefix cache holds them.
    cached_elements: int
    # The elements that a hybrid's convolutions and scans keep there for each prefix.
    state_elements: int
    # The bytes per element in which ranks exchange gradients.
    sent_gradient_width: int

    def holders(self, weight: Weight) -> int:
        """Return the number of ranks among which ZeRO shards this weight."""
        return self.replicas // self.strategy.expert_size if weight.is_expert_shard else self.replicas

    @property
    def exchanges_each_micro_batch(self) -> bool:
        return self.strategy.shards_gradients and not self.coalesces

    def size(self, key: str) -> float:
        """Return a size in elements from the DeepSpeed config's `zero_optimization` block, or DeepSpeed's default."""
        return float(self.zero.get(key, _DEFAULTS[key]))

    def gathers_once(self, elements: float) -> bool:
        """Return whether ZeRO-3 keeps a model of this size gathered between a step's micro-batches."""
        return elements <= min(self.size("stage3_max_live_parameters"), self.size("stage3_max_reuse_distance"))

    def samples_whole(self, elements: float) -> bool:
        """Return whether each rank has all parameters gathered while it generates text, for a model of this size."""
        requested = bool(self.sampling and self.sampling.gathers)
        return not self.strategy.shards_parameters or requested or elements <= self.size("stage3_max_live_parameters")

    @property
    def state_width(self) -> float:
        return state_width(self.optim)

    def state_bytes(self, weight: Weight) -> float:
        """Return the bytes of optimizer state for one weight."""
        stays_fp32 = self.optim.endswith("8bit") and (weight.is_embedding or weight.elements < _LEAST_IN_EIGHT_BITS)
        return weight.elements * (8 if stays_fp32 else self.state_width)


def pinned_excess(setup: Setup, held: Iterable[float], freed: Iterable[float] = ()) -> float:
    """Return the host memory that is wasted because torch rounds each pinned buffer up to a power of two.

    `held` lists the sizes of the buffers in use. A 3 MB buffer in use wastes 1 MB, because it is rounded up to 4 MB.
    `freed` lists the sizes of freed buffers. A freed 3 MB buffer wastes all 4 MB, because the allocator caches it.

    The result is 0 without GPUs, or if torch can be told to pin exact sizes.
    """
    if not setup.on_gpus or can_pin_exact_sizes(setup.offloads_activations):
        return 0
    return sum(_next_power_of_two(size) - size for size in held) + sum(map(_next_power_of_two, freed))


def _next_power_of_two(size: float) -> float:
    return 2.0 ** math.ceil(math.log2(size)) if size else 0


class MemoryModel:
    """Counts the memory of a simulated optimizer step on one device or under DDP. Subclasses do the same for ZeRO.

    Under DDP, gradients normally take no extra memory, because they are views of DDP's buckets. In a run in which DDP
    rebuilds its buckets, the gradients are counted in addition to the buckets.

    In every method, the argument `weight` is an index into `Trace.weights`.
    """

    def __init__(self, setup: Setup, share: Share, replica: int, has_stepped: bool) -> None:
        self.setup, self.replica, self.has_stepped, self.tally = setup, replica, has_stepped, Tally()
        self.elements = {index: weight.elements for index, weight in share.weights.items()}
        self.bytes = {index: self.elements[index] * weight.width for index, weight in share.weights.items()}
        self.gradient_bytes = {index: count * GRADIENT_WIDTH for index, count in self.elements.items()}
        self.holders = {index: setup.holders(weight) for index, weight in share.weights.items()}
        self.trained = [index for index, weight in share.weights.items() if weight.is_trained]
        self.trained_elements = sum(self.elements[index] for index in self.trained)
        self.width = share.weights[self.trained[0]].width if self.trained else 4
        self.host_bytes = self.disk_bytes = 0.0
        # The weights whose unsharded gradient is in memory now.
        self.full_gradients: set[int] = set()
        self.is_last_micro_batch = self.gradients_are_views = False
        # Whether ZeRO-2 or ZeRO-3 keeps this step's gradients unsharded until its last backward pass ends.
        self.defers_reduction = False
        # ZeRO's reduce bucket: the weights whose gradients are in it, their elements, and its capacity in elements.
        self.bucket, self.filled, self.capacity = list[int](), 0.0, setup.size("reduce_bucket_size")
        # The optimizer allocates its state during the first step.
        self.pending_state_bytes = self.start(share)
        if has_stepped:
            self.make_state()

    def start(self, share: Share) -> float:
        """Count the memory that is allocated before the first step, such as the parameters.

        Return the bytes of optimizer state that the first step will allocate on the device.
        """
        self.tally.add("parameters", sum(self.bytes.values()))
        if self.setup.replicas > 1:
            self.gradients_are_views = self.setup.ddp_keeps_buckets
            self.tally.add(
                "gradients" if self.gradients_are_views else "buffers", self.trained_elements * GRADIENT_WIDTH
            )
        return sum(self.setup.state_bytes(share.weights[index]) for index in self.trained)

    def make_state(self) -> None:
        self.tally.add("optimizer", self.pending_state_bytes)
        self.pending_state_bytes = 0

    def begin_forward(self) -> None:
        """Update the simulated memory when a micro-batch starts its forward pass.

        The base class does nothing. The subclass for ZeRO-3 resets its count of the parameters that remain to be
        gathered.
        """

    def use(self, weight: int, moment: int) -> None:
        """Update the simulated memory when a layer uses a weight.

        The base class does nothing. The subclass for ZeRO-3 counts the gathered parameters.

        `moment` says when the weight is used. A micro-batch's events, such as the uses of weights, are numbered from
        the start of the forward pass to the end of the backward pass, and `moment` is this event's number.
        """

    def gradient(self, weight: int) -> None:
        """Count the memory of a weight's gradient, which the backward pass has just computed."""
        if self.gradients_are_views:
            self.tally.add_temporary("gradients", self.gradient_bytes[weight])
        elif weight not in self.full_gradients:
            self.full_gradients.add(weight)
            self.tally.add("gradients", self.gradient_bytes[weight])

    def add_to_bucket(self, weight: int) -> bool:
        """Simulate adding a weight's gradient to the bucket in which ZeRO collects gradients to reduce them together.

        If the bucket has no room for the gradient, the bucket is reduced and emptied first. Return true if ZeRO copies
        the gradient into the bucket, and false if the gradient is larger than the whole bucket.
        """
        if self.filled + self.elements[weight] > self.capacity:
            self.flush()
        self.bucket.append(weight)
        self.filled += self.elements[weight]
        return self.elements[weight] <= self.capacity

    def flush(self) -> None:
        """Simulate reducing the gradients in ZeRO's bucket, and empty the bucket. The base class does nothing."""

    def end_backward(self) -> None:
        """Update the simulated memory when a micro-batch's backward pass has ended.

        The base class does nothing. The subclasses for ZeRO reduce the waiting gradients, and free those gradients'
        memory.
        """

    def step(self) -> None:
        """Count the memory of the optimizer step: the optimizer's state, and the update's temporary tensors."""
        self.make_state()
        self.update(self.trained_elements, max((self.elements[index] for index in self.trained), default=0))

    def update(self, elements: float, largest: float) -> None:
        """Count the temporary memory that the optimizer needs to update parameters with `elements` elements in total.

        An unfused optimizer such as Adam allocates a tensor for the square root of its second moment. On a GPU it does
        so for all parameters at once. On a CPU it does so for one parameter at a time, so only `largest`, the largest
        parameter's element count, matters.
        """
        if not self.setup.optim.endswith(("_fused", "bit")) and self.setup.optim != "sgd":
            self.tally.add_temporary("optimizer", 4 * (elements if self.setup.on_gpus else 2 * largest))
