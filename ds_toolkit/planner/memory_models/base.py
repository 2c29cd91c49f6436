"""The tally, and the engines that shard nothing."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ds_toolkit.config.strategy import Strategy, state_width
from ds_toolkit.planner.tracing.outline import Weight
from ds_toolkit.planner.tracing.timeline import Share

PARTS = ("parameters", "gradients", "optimizer", "activations", "loss", "buffers")
# Embeddings and small tensors keep their state in 32 bits.
_LEAST_IN_EIGHT_BITS = 4096
# Gradients are summed and exchanged in fp32, whatever the weights' type.
GRADIENT_WIDTH = 4
# DeepSpeed takes each gradient's norm from a copy in fp64.
NORM_WIDTH = 8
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
    """The bytes that are held for each purpose, and their peak."""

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

    def briefly(self, part: str, size: float) -> None:
        self.add(part, size)
        self.add(part, -size)


class Teacher(NamedTuple):
    """A frozen model that runs before each step."""

    weight_bytes: int
    head_bytes: int
    # Its arithmetic for a token, over the student's.
    relative_work: float


class Sampling(NamedTuple):
    """A rank's batches of sampling before a step."""

    # Of one batch.
    prompts: int
    prompt_length: int
    sequences: int
    new_tokens: int
    batches: int
    # The keys and values once the prompts are read, and at the end.
    prompt_cache_bytes: int
    cache_bytes: int
    score_bytes: int
    # Of reward models.
    judge_bytes: int
    # --ds3_gather_for_generation.
    gathers: bool | None
    # Whether the trained weights have a frozen copy.
    keeps_start: bool
    # That learn from one rollout.
    steps: int


@dataclass(frozen=True)
class Setup:
    """The engine's options that its memory depends on."""

    strategy: Strategy
    # The resolved `zero_optimization` block.
    zero: dict[str, Any]
    optim: str
    # The ranks that hold the same weights, whether they split rows or a row's tokens.
    replicas: int
    on_gpus: bool
    ddp_keeps_buckets: bool
    coalesces: bool = False
    # Of a mixture: whether its balancing loss is on, and the experts that a token goes to.
    balances: bool = False
    experts_per_token: int = 1
    recomputed_share: float = 0.0
    extra_passes: int = 0
    teacher: Teacher | None = None
    sampling: Sampling | None = None
    autocasts: bool = False
    offloads_activations: bool = False
    # The heads of keys, as a share of those of queries.
    key_share: float = 1.0
    # The bytes in which ranks exchange a gradient.
    sent_gradient_width: int = GRADIENT_WIDTH

    def holders(self, weight: Weight) -> int:
        """The ranks that have this weight, among which ZeRO shards it."""
        return self.replicas // self.strategy.expert_size if weight.is_divided else self.replicas

    @property
    def exchanges_each_micro_batch(self) -> bool:
        return self.strategy.shards_gradients and not self.coalesces

    def size(self, key: str) -> float:
        return float(self.zero.get(key, _DEFAULTS[key]))

    def gathers_once(self, elements: float) -> bool:
        """Whether ZeRO-3 keeps a model of this size whole between a step's micro-batches."""
        return elements <= min(self.size("stage3_max_live_parameters"), self.size("stage3_max_reuse_distance"))

    def samples_whole(self, elements: float) -> bool:
        """Whether a rank holds a model of this size whole while it samples."""
        asked = self.sampling and self.sampling.gathers
        fits = elements <= self.size("stage3_max_live_parameters")
        return not self.strategy.shards_parameters or (fits or bool(asked))

    @property
    def state_width(self) -> float:
        return state_width(self.optim)

    def state_bytes(self, weight: Weight) -> float:
        is_spared = self.optim.endswith("8bit") and (weight.is_embedding or weight.elements < _LEAST_IN_EIGHT_BITS)
        return weight.elements * (8 if is_spared else self.state_width)


class MemoryModel:
    """The memory of one process, or of DDP, with whole gradients.

    DDP's live in its buckets, or beside them if it regroups those.
    """

    def __init__(self, setup: Setup, share: Share, replica: int, has_stepped: bool) -> None:
        self.setup, self.replica, self.has_stepped, self.tally = setup, replica, has_stepped, Tally()
        self.elements = {index: weight.elements for index, weight in share.weights.items()}
        self.bytes = {index: self.elements[index] * weight.width for index, weight in share.weights.items()}
        self.gradient_bytes = {index: count * GRADIENT_WIDTH for index, count in self.elements.items()}
        self.holders = {index: setup.holders(weight) for index, weight in share.weights.items()}
        self.trained = [index for index, weight in share.weights.items() if weight.is_trained]
        self.count = sum(self.elements[index] for index in self.trained)
        self.width = share.weights[self.trained[0]].width if self.trained else 4
        self.host_bytes = self.disk_bytes = 0.0
        self.whole: set[int] = set()
        self.is_last = self.has_places = False
        # Whether ZeRO-2 or ZeRO-3 keeps this step's gradients whole until its last backward pass has ended.
        self.defers = False
        # ZeRO's bucket of gradients, in elements.
        self.bucket, self.filled, self.capacity = list[int](), 0.0, setup.size("reduce_bucket_size")
        # The optimizer makes its state in the first step.
        self.unmade_state = self.start(share)
        if has_stepped:
            self.make_state()

    def start(self, share: Share) -> float:
        """Add what is there before any step, and return the bytes of the optimizer's own state on the device."""
        self.tally.add("parameters", sum(self.bytes.values()))
        if self.setup.replicas > 1:
            self.has_places = self.setup.ddp_keeps_buckets
            self.tally.add("gradients" if self.has_places else "buffers", self.count * GRADIENT_WIDTH)
        return sum(self.setup.state_bytes(share.weights[index]) for index in self.trained)

    def make_state(self) -> None:
        self.tally.add("optimizer", self.unmade_state)
        self.unmade_state = 0

    def begin_forward(self) -> None:
        pass

    def use(self, weight: int, moment: int) -> None:
        """Note that a weight is used. `moment` counts through one micro-batch's two passes."""

    def gradient(self, weight: int) -> None:
        if self.has_places:
            self.tally.briefly("gradients", self.gradient_bytes[weight])
        elif weight not in self.whole:
            self.whole.add(weight)
            self.tally.add("gradients", self.gradient_bytes[weight])

    def add_to_bucket(self, weight: int) -> bool:
        """Queue a gradient for ZeRO to reduce. Returns whether it fits a bucket, and so is copied into it."""
        if self.filled + self.elements[weight] > self.capacity:
            self.flush()
        self.bucket.append(weight)
        self.filled += self.elements[weight]
        return self.elements[weight] <= self.capacity

    def flush(self) -> None:
        """Reduce the bucket's gradients, and empty it."""

    def end_backward(self) -> None:
        pass

    def step(self) -> None:
        self.make_state()
        self.update(self.count, max((self.elements[index] for index in self.trained), default=0))

    def update(self, elements: float, largest: float) -> None:
        """Add what the optimizer's step takes.

        Unfused, an optimizer takes a square root beside its state: of all at once on a GPU, else one by one.
        """
        if not self.setup.optim.endswith(("_fused", "bit")) and self.setup.optim != "sgd":
            self.tally.briefly("optimizer", 4 * (elements if self.setup.on_gpus else 2 * largest))
