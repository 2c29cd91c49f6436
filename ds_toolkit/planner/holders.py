"""What each engine allocates besides the pass itself, followed from DeepSpeed's and DDP's source.

Each is told of a step's landmarks in order, and keeps a tally of bytes by purpose.
"""

from dataclasses import dataclass, field
from typing import Any

from ds_toolkit.planner.timeline import Share
from ds_toolkit.strategy import Strategy

PARTS = ("parameters", "gradients", "optimizer", "activations", "loss", "buffers")
# Bytes of state for each trained element. Adafactor's is a row and a column for each matrix.
_STATE_BYTES = {"adamw_torch": 8, "paged_adamw_32bit": 8, "adagrad": 4, "rmsprop": 4, "sgd": 0, "adafactor": 0}
_EIGHT_BIT_STATE = 2
# DeepSpeed takes each gradient's norm from a copy in fp64.
_NORM_WIDTH = 8
_DEFAULTS = {
    "reduce_bucket_size": 5e8,
    "stage3_param_persistence_threshold": 1e5,
    "stage3_max_live_parameters": 1e9,
    "stage3_max_reuse_distance": 1e9,
    "sub_group_size": 1e9,
}


@dataclass
class Tally:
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


@dataclass(frozen=True)
class Setup:
    strategy: Strategy
    # The resolved `zero_optimization` block.
    zero: dict[str, Any]
    optim: str
    replicas: int
    on_gpus: bool

    def size(self, key: str) -> float:
        return float(self.zero.get(key, _DEFAULTS[key]))

    def gathers_once(self, elements: float) -> bool:
        """Whether ZeRO-3 keeps a model of this size whole between a step's micro-batches."""
        return elements <= min(self.size("stage3_max_live_parameters"), self.size("stage3_max_reuse_distance"))

    @property
    def state_width(self) -> int:
        return _STATE_BYTES.get(self.optim.removesuffix("_fused"), _EIGHT_BIT_STATE)


class Holder:
    """One process, or DDP: whole gradients, and under DDP as much again in buckets."""

    def __init__(self, setup: Setup, share: Share, replica: int, has_stepped: bool) -> None:
        self.setup, self.replica, self.tally = setup, replica, Tally()
        self.elements = {index: weight.elements for index, weight in share.weights.items()}
        self.bytes = {index: self.elements[index] * weight.width for index, weight in share.weights.items()}
        self.trained = [index for index, weight in share.weights.items() if weight.is_trained]
        self.count = sum(self.elements[index] for index in self.trained)
        self.width = share.weights[self.trained[0]].width if self.trained else 4
        self.host_bytes = self.disk_bytes = 0.0
        self.whole: set[int] = set()
        self.is_last = False
        # The optimizer makes its state in the first step.
        self.unmade_state = self.start(share)
        if has_stepped:
            self.make_state()

    def start(self, share: Share) -> float:
        """Add what is there before any step, and return the bytes of the optimizer's own state on the device."""
        self.tally.add("parameters", sum(self.bytes.values()))
        self.tally.add("buffers", self.count * self.width * (self.setup.replicas > 1))
        return self.count * self.setup.state_width

    def make_state(self) -> None:
        self.tally.add("optimizer", self.unmade_state)
        self.unmade_state = 0

    def begin_forward(self) -> None:
        pass

    def use(self, weight: int, moment: int) -> None:
        """`moment` counts through one micro-batch's two passes."""

    def gradient(self, weight: int) -> None:
        if weight not in self.whole:
            self.whole.add(weight)
            self.tally.add("gradients", self.bytes[weight])

    def end_backward(self) -> None:
        pass

    def step(self) -> None:
        self.make_state()
        self.update(self.count, max((self.elements[index] for index in self.trained), default=0))

    def update(self, elements: float, largest: float) -> None:
        """Unfused, an optimizer takes a square root beside its state: of all at once on a GPU, else one by one."""
        if not self.setup.optim.endswith("_fused") and self.setup.optim != "sgd":
            self.tally.briefly("optimizer", 4 * (elements if self.setup.on_gpus else 2 * largest))


class Zero12(Holder):
    """Gradients pass through buckets. A rank then keeps whole those of the parameters that reach into its partition."""

    def start(self, share: Share) -> float:
        setup, self.partition = self.setup, self.count / self.setup.replicas
        self.own: dict[int, float] = {}
        start = -self.replica * self.partition
        for index in self.trained:
            if (overlap := min(start + self.elements[index], self.partition) - max(start, 0)) > 0:
                self.own[index] = overlap
            start += self.elements[index]
        self.overlaps = bool(setup.zero.get("overlap_comm"))
        self.capacity = setup.size("reduce_bucket_size")
        self.bucket: list[int] = []
        self.filled = self.bucket_bytes = self.kept = 0.0
        self.has_partition = False
        self.tally.add("parameters", sum(self.bytes.values()))
        if not setup.strategy.offloads:
            self.tally.add("optimizer", 4 * self.partition)
            return self.partition * setup.state_width
        self.host_bytes = self.partition * (8 + setup.state_width + 2 * self.width)
        self.tally.add("buffers", max(self.bytes[index] for index in self.trained))
        return 0

    def gradient(self, weight: int) -> None:
        super().gradient(weight)
        if not self.bucket_bytes:
            self._add_buckets(1 + self.overlaps)
        if self.setup.strategy.zero_stage == 2 or (self.is_last and self.overlaps):
            self._reduce(weight)

    def _add_buckets(self, count: int) -> None:
        self.bucket_bytes += count * self.capacity * self.width
        self.tally.add("buffers", count * self.capacity * self.width)

    def _drop(self, weight: int) -> None:
        if weight in self.whole:
            self.whole.remove(weight)
            self.tally.add("gradients", -self.bytes[weight])

    def _reduce(self, weight: int) -> None:
        if self.filled + self.elements[weight] > self.capacity:
            self._flush()
        self.bucket.append(weight)
        self.filled += self.elements[weight]
        if self.elements[weight] <= self.capacity:
            self._drop(weight)
        elif self.setup.strategy.offloads:
            self.tally.briefly("gradients", self.bytes[weight])

    def _flush(self) -> None:
        strategy, owned = self.setup.strategy, [index for index in self.bucket if index in self.own]
        if owned and sum(self.own[index] for index in owned) < self.filled <= self.capacity:
            # Slices for several ranks are joined into a copy.
            self.tally.briefly("buffers", self.filled * self.width)
        if owned and strategy.offloads and self.is_last:
            self.tally.briefly("buffers", _NORM_WIDTH * max(self.own[index] for index in owned))
        elif owned and not strategy.offloads and not self.has_partition:
            self.has_partition = True
            self.tally.add("gradients", sum(self.bytes[index] for index in self.own))
        for index in self.bucket:
            if not strategy.offloads if index in self.own else strategy.zero_stage == 2:
                self._drop(index)
        self.bucket, self.filled = [], 0

    def end_backward(self) -> None:
        if self.setup.strategy.zero_stage == 1 and not self.is_last:
            return
        if self.setup.strategy.zero_stage == 1 and not self.overlaps:
            self._add_buckets(self.setup.strategy.has_stages)
            for index in self.trained:
                self._reduce(index)
        self._flush()
        # The first micro-batch's partition stays, and the later ones are added to it.
        self.kept = 0 if self.setup.strategy.offloads else sum(self.bytes[index] for index in self.own)
        self.tally.set("gradients", self.kept)
        self.tally.add("buffers", -self.bucket_bytes)
        self.whole, self.bucket_bytes, self.has_partition = set(), 0, False

    def step(self) -> None:
        if self.setup.strategy.offloads:
            return
        self.tally.briefly("buffers", _NORM_WIDTH * max(self.own.values(), default=0))
        # The partition is joined into one tensor, and that is cast for the masters.
        self.tally.briefly("gradients", self.partition * (self.width + 4 * (self.width < 4)))
        self.tally.set("gradients", 4 * self.partition)
        self.make_state()
        self.update(self.partition, self.partition)


class Zero3(Holder):
    """Prefetching runs ahead until `stage3_max_live_parameters` are whole, and each goes after its last use."""

    def start(self, share: Share) -> float:
        setup, strategy, ranks = self.setup, self.setup.strategy, self.setup.replicas
        self.partition, self.capacity = self.count / ranks, setup.size("reduce_bucket_size")
        threshold = setup.size("stage3_param_persistence_threshold")
        self.passing = {index for index, count in self.elements.items() if count > threshold}
        moments = [*share.forward, *share.backward]
        self.last_use = {each.weight: at for at, each in enumerate(moments) if each.weight in self.passing}
        self.live_limit = setup.size("stage3_max_live_parameters") * self.width
        self.stays_whole = setup.gathers_once(sum(self.elements.values()))
        self.wanted = self.gathered = self.filled = 0.0
        self.finished: list[int] = []
        self.bucket: list[int] = []

        shards = sum(self.bytes.values()) / ranks
        # Alone, a rank's shard is the parameter, unless that has to come to a GPU first.
        self.gathers = ranks > 1 or (setup.on_gpus and strategy.offload_parameters != "none")
        self.tally.add("parameters", self.gathers * sum(self.bytes[i] for i in self.bytes if i not in self.passing))
        self.tally.add("buffers", self.capacity * self.width)
        if strategy.offload_parameters == "none":
            self.tally.add("parameters", shards)
        else:
            self.host_bytes += shards
            self.disk_bytes += shards * (strategy.offload_parameters == "nvme")
        if strategy.offload_optimizer == "none":
            # In fp32 the shards are the masters.
            self.tally.add("optimizer", 4 * self.partition * (self.width < 4))
            self.tally.add("gradients", self.partition * self.width)
            return self.partition * setup.state_width
        state = self.partition * (8 + setup.state_width)
        self.host_bytes += self.partition * self.width + state
        if strategy.offload_optimizer == "nvme":
            self.disk_bytes += state
            self.host_bytes += 16 * self._sub_group() - state
        if strategy.offload_parameters == "nvme":
            options = setup.zero["offload_param"]
            buffers = (options.get("buffer_count", 5) + 1) * options.get("buffer_size", 1e8)
            self.host_bytes += (
                buffers + min(options.get("max_in_cpu", 1e9), shards / self.width)
            ) * self.width - shards
        return 0

    def _sub_group(self) -> float:
        """The largest. A group is closed by the parameter that fills it."""
        largest = size = 0.0
        for index in self.trained:
            size = (0 if size >= self.setup.size("sub_group_size") else size) + self.elements[
                index
            ] / self.setup.replicas
            largest = max(largest, size)
        return largest

    def _gather(self, size: float) -> None:
        self.tally.add("parameters", self.gathers * (size - self.gathered))
        self.gathered = size

    def begin_forward(self) -> None:
        self.wanted, self.finished = sum(self.bytes[index] for index in self.passing if index in self.last_use), []

    def use(self, weight: int, moment: int) -> None:
        self.wanted -= sum(self.bytes[index] for index in self.finished)
        is_released = self.last_use.get(weight) == moment and (self.is_last or not self.stays_whole)
        self.finished = [weight] * is_released
        self._gather(max(min(self.wanted, self.live_limit), self.bytes[weight] * (weight in self.passing)))

    def gradient(self, weight: int) -> None:
        self.tally.add("gradients", self.bytes[weight])
        if self.filled + self.elements[weight] > self.capacity:
            self._flush()
        self.bucket.append(weight)
        self.filled += self.elements[weight]
        if self.elements[weight] <= self.capacity:
            self.tally.add("gradients", -self.bytes[weight])

    def _flush(self) -> None:
        if len(self.bucket) > 1 or self.filled % self.setup.replicas:
            # They are interleaved by rank, into a copy.
            self.tally.briefly("buffers", self.filled * self.width)
        if self.filled > self.capacity:
            self.tally.add("gradients", -self.filled * self.width)
        self.bucket, self.filled = [], 0

    def end_backward(self) -> None:
        self._flush()
        if self.is_last or not self.stays_whole:
            self._gather(0)

    def step(self) -> None:
        if self.setup.strategy.offload_optimizer != "none":
            return
        largest, group = max(self.elements[index] for index in self.trained) / self.setup.replicas, self._sub_group()
        self.tally.briefly("buffers", _NORM_WIDTH * largest)
        self.make_state()
        self.tally.add("gradients", 4 * group)
        self.tally.briefly("gradients", group * self.width * (self.width < 4))
        self.update(group, group)


def holder_class(strategy: Strategy) -> type[Holder]:
    return (Holder, Zero12, Zero12, Zero3)[strategy.zero_stage]
