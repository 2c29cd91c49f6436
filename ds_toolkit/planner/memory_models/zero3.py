"""ZeRO-3, after DeepSpeed's `stage3.py`."""

from collections import Counter
from collections.abc import Hashable

from ds_toolkit.planner.memory_models.base import GRADIENT_WIDTH, NORM_WIDTH, MemoryModel
from ds_toolkit.planner.pinned import pinned_excess
from ds_toolkit.planner.tracing.timeline import Moment, Share


class Zero3(MemoryModel):
    """The memory of ZeRO-3.

    Prefetching runs ahead until `stage3_max_live_parameters` are whole, and each unit goes after its last use.

    A unit is a block's weights, or one weight outside the blocks.
    """

    def start(self, share: Share) -> float:
        setup, strategy, ranks = self.setup, self.setup.strategy, self.setup.replicas
        self.partition = sum(self.elements[index] / self.holders[index] for index in self.trained)
        threshold = setup.size("stage3_param_persistence_threshold")
        self.passing = {index for index, count in self.elements.items() if count > threshold}
        moments = [*share.forward, *share.backward]
        self.units = {i: ("block", share.owners[i]) if i in share.owners else i for i in self.passing}
        self.unit_bytes: Counter[Hashable] = Counter()
        for index, unit in self.units.items():
            # Experts that one rank holds are never copied.
            self.unit_bytes[unit] += self.bytes[index] * (self.holders[index] > 1 or ranks == 1)
        self.last_use = {self._unit(each.weight): at for at, each in enumerate(moments) if each.weight in self.units}
        self.live_limit = setup.size("stage3_max_live_parameters") * self.width
        self.stays_whole = setup.gathers_once(sum(self.elements.values()))
        # A run's very first pass only records the order.
        self.unpacking: dict[int, list[float]] = {}
        if ranks > 1 and (self.has_stepped or not self.stays_whole):
            self.unpacking = self._prefetches(share.forward, 0)
        if ranks > 1 and not self.stays_whole:
            self.unpacking |= self._prefetches(share.backward, len(share.forward))
        self.wanted = self.gathered = self.finished = 0.0

        shards = sum(size / self.holders[index] for index, size in self.bytes.items())
        # Alone, a rank's shard is the parameter, unless that has to come to a GPU first.
        self.gathers = ranks > 1 or (setup.on_gpus and strategy.offload_parameters != "none")
        self.tally.add("parameters", self.gathers * sum(self.bytes[i] for i in self.bytes if i not in self.passing))
        self.tally.add("buffers", self.capacity * GRADIENT_WIDTH)
        if strategy.offload_parameters == "none":
            self.tally.add("parameters", shards)
        else:
            self.host_bytes += shards
            self.disk_bytes += shards * (strategy.offload_parameters == "nvme")
        self.host_bytes += self._pinned_excess()
        if strategy.offload_optimizer == "none":
            # In fp32 the shards are the masters.
            self.tally.add("optimizer", 4 * self.partition * (self.width < 4))
            self.tally.add("gradients", self.partition * GRADIENT_WIDTH)
            return self.partition * setup.state_width
        state = self.partition * (8 + setup.state_width)
        self.host_bytes += self.partition * GRADIENT_WIDTH + state
        if strategy.offload_optimizer == "nvme":
            self.disk_bytes += state
            self.host_bytes += 16 * max(self._sub_groups()) - state
        if strategy.offload_parameters == "nvme":
            options = setup.zero["offload_param"]
            buffers = (options.get("buffer_count", 5) + 1) * options.get("buffer_size", 1e8)
            self.host_bytes += (
                buffers + min(options.get("max_in_cpu", 1e9), shards / self.width)
            ) * self.width - shards
        return 0

    def _unit(self, weight: int | None) -> Hashable:
        return None if weight is None else self.units.get(weight)

    def _sub_groups(self) -> list[float]:
        """The sizes of the sub-groups. A group is closed by the parameter that fills it."""
        sizes = [0.0]
        for index in self.trained:
            if sizes[-1] >= self.setup.size("sub_group_size"):
                sizes.append(0)
            sizes[-1] += self.elements[index] / self.holders[index]
        return sizes

    def _pinned_excess(self) -> float:
        """Each weight's shard is pinned as it loads. Trained ones then move into one buffer."""
        strategy, held, freed = self.setup.strategy, list[float](), list[float]()
        if strategy.offload_parameters == "cpu":
            shards = {index: self.bytes[index] / self.holders[index] for index in self.passing}
            freed += [shards.pop(index) for index in self.trained if index in shards]
            held += [*shards.values(), self.partition * self.width]
        if strategy.offload_optimizer != "none":
            held.append(self.partition * GRADIENT_WIDTH)
        if strategy.offload_optimizer == "cpu":
            # The masters and their gradients.
            held += 2 * [4 * size for size in self._sub_groups()]
        return pinned_excess(self.setup, held, freed)

    def _prefetches(self, moments: list[Moment], offset: int) -> dict[int, list[float]]:
        """Bytes that come and go, by moment.

        Parameters that were fetched together are copied out of one buffer at the first use of any, and the buffer
        goes at the first use of the last unit.
        """
        first_use: dict[Hashable, int] = {}
        for at, moment in enumerate(moments, offset):
            if moment.weight is not None and moment.weight in self.units:
                first_use.setdefault(self.units[moment.weight], at)
        buckets: list[list[Hashable]] = []
        # The pass's first unit is fetched alone.
        filled = capacity = self.setup.size("stage3_prefetch_bucket_size") * self.width
        for unit in first_use:
            if filled >= capacity:
                filled = 0 if buckets else capacity
                buckets.append([])
            buckets[-1].append(unit)
            filled += self.unit_bytes[unit]
        changes: dict[int, list[float]] = {}
        for bucket in (bucket for bucket in buckets if len(bucket) > 1 or not isinstance(bucket[0], int)):
            size = sum(self.unit_bytes[unit] for unit in bucket)
            changes.setdefault(first_use[bucket[0]], []).append(size)
            changes.setdefault(first_use[bucket[-1]], []).append(-size)
        return changes

    def _gather(self, size: float) -> None:
        self.tally.add("parameters", self.gathers * (size - self.gathered))
        self.gathered = size

    def begin_forward(self) -> None:
        self.wanted, self.finished = sum(self.unit_bytes[unit] for unit in self.last_use), 0

    def use(self, weight: int, moment: int) -> None:
        unit = self._unit(weight)
        self.wanted -= self.finished
        is_released = self.last_use.get(unit) == moment and (self.is_last or not self.stays_whole)
        self.finished = self.unit_bytes[unit] * is_released
        self._gather(max(min(self.wanted, self.live_limit), self.unit_bytes[unit]))
        for size in self.unpacking.get(moment, ()):
            self.tally.add("buffers", size)

    def gradient(self, weight: int) -> None:
        super().gradient(weight)
        if not self.defers:
            self._reduce(weight)

    def _reduce(self, weight: int) -> None:
        self.whole.discard(weight)
        if self.add_to_bucket(weight):
            self.tally.add("gradients", -self.gradient_bytes[weight])

    def flush(self) -> None:
        is_interleaved = len(self.bucket) > 1 or self.filled % self.setup.replicas > 0
        # Interleaving them by rank makes a copy, and gloo, unlike NCCL, reduce-scatters in a copy of its own.
        copies = is_interleaved + (not self.setup.on_gpus)
        self.tally.briefly("buffers", copies * self.filled * GRADIENT_WIDTH)
        if self.filled > self.capacity:
            self.tally.add("gradients", -self.filled * GRADIENT_WIDTH)
        self.bucket, self.filled = [], 0

    def end_backward(self) -> None:
        if self.defers and self.is_last:
            self._gather(0)
            for index in sorted(self.whole):
                self._reduce(index)
        self.flush()
        if self.stays_whole:
            # The step's other passes fetch nothing.
            self.unpacking = {}
        if self.is_last or not self.stays_whole:
            self._gather(0)

    def step(self) -> None:
        if self.setup.strategy.offload_optimizer != "none":
            return
        largest = max(self.elements[index] / self.holders[index] for index in self.trained)
        group = max(self._sub_groups())
        self.tally.briefly("buffers", NORM_WIDTH * largest)
        self.make_state()
        self.tally.add("gradients", 4 * group)
        self.update(group, group)
