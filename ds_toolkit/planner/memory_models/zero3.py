"""Predict the memory of a step under ZeRO-3, following DeepSpeed's `stage3.py`."""

from collections import Counter
from collections.abc import Hashable

from ds_toolkit.planner.memory_models.base import GRADIENT_WIDTH, NORM_WIDTH, MemoryModel, pinned_excess
from ds_toolkit.planner.tracing.timeline import Moment, Share


class Zero3(MemoryModel):
    """Counts the memory of a simulated optimizer step under ZeRO-3.

    Parameters are all-gathered in units. A unit is all weights of one transformer block, or one weight outside the
    blocks. ZeRO-3 prefetches units until `stage3_max_live_parameters` parameters are gathered, and releases each unit
    after the unit's last use.
    """

    def start(self, share: Share) -> float:
        setup, strategy, ranks = self.setup, self.setup.strategy, self.setup.replicas
        self.partition = sum(self.elements[index] / self.holders[index] for index in self.trained)
        threshold = setup.size("stage3_param_persistence_threshold")
        # Larger weights are gathered and released. The others are persistent, and stay gathered.
        self.transient = {index for index, count in self.elements.items() if count > threshold}
        self.units = {
            index: ("block", share.owners[index]) if index in share.owners else index for index in self.transient
        }
        self.unit_bytes: Counter[Hashable] = Counter()
        for index, unit in self.units.items():
            # Under expert parallelism, an expert that only one rank holds needs no all-gather.
            self.unit_bytes[unit] += self.bytes[index] if self.holders[index] > 1 or ranks == 1 else 0
        self.last_use: dict[Hashable, int] = {
            self.units[moment.weight]: position
            for position, moment in enumerate([*share.forward, *share.backward])
            if moment.weight in self.units
        }
        self.live_limit = setup.size("stage3_max_live_parameters") * self.width
        self.stays_whole = setup.gathers_once(sum(self.elements.values()))
        # The first forward pass of a run prefetches nothing. It only records the order in which weights are used.
        self.prefetch_buffers: dict[int, list[float]] = {}
        if ranks > 1 and (self.has_stepped or not self.stays_whole):
            self.prefetch_buffers = self._prefetches(share.forward, 0)
        if ranks > 1 and not self.stays_whole:
            self.prefetch_buffers |= self._prefetches(share.backward, len(share.forward))
        self.remaining_bytes = self.gathered_bytes = self.released_bytes = 0.0

        shards = sum(size / self.holders[index] for index, size in self.bytes.items())
        # On a single rank the shard is the whole parameter, so gathering allocates only if it copies from the host.
        self.gathers = ranks > 1 or (setup.on_gpus and strategy.offload_parameters != "none")
        if self.gathers:
            self.tally.add("parameters", sum(size for index, size in self.bytes.items() if index not in self.transient))
        self.tally.add("buffers", self.capacity * GRADIENT_WIDTH)
        if strategy.offload_parameters == "none":
            self.tally.add("parameters", shards)
        else:
            self.host_bytes += shards
            self.disk_bytes += shards if strategy.offload_parameters == "nvme" else 0
        self.host_bytes += self._pinned_excess()
        if strategy.offload_optimizer == "none":
            # In fp32 the shards serve as the master weights. Half precision needs an fp32 copy.
            self.tally.add("optimizer", 4 * self.partition if self.width < 4 else 0)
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

    def _sub_groups(self) -> list[float]:
        """Return the number of elements in each of ZeRO-3's sub-groups. The optimizer updates one sub-group at a time.

        Parameters are added to a sub-group until the sub-group has at least `sub_group_size` elements.
        """
        sizes = [0.0]
        for index in self.trained:
            if sizes[-1] >= self.setup.size("sub_group_size"):
                sizes.append(0)
            sizes[-1] += self.elements[index] / self.holders[index]
        return sizes

    def _pinned_excess(self) -> float:
        """Return the host memory that offloading wastes, because torch rounds pinned buffers up to a power of two.

        ZeRO-3 pins a separate buffer for each weight's shard when the model loads. Later it moves the shards of all
        trained weights into one large buffer, and frees the separate buffers of those weights.
        """
        strategy, held, freed = self.setup.strategy, list[float](), list[float]()
        if strategy.offload_parameters == "cpu":
            shards = {index: self.bytes[index] / self.holders[index] for index in self.transient}
            freed += [shards.pop(index) for index in self.trained if index in shards]
            held += [*shards.values(), self.partition * self.width]
        if strategy.offload_optimizer != "none":
            held.append(self.partition * GRADIENT_WIDTH)
        if strategy.offload_optimizer == "cpu":
            # The fp32 master weights and their gradients.
            held += 2 * [4 * size for size in self._sub_groups()]
        return pinned_excess(self.setup, held, freed)

    def _prefetches(self, moments: list[Moment], offset: int) -> dict[int, list[float]]:
        """Work out when ZeRO-3 allocates and frees its prefetch buffers during a forward or backward pass.

        `moments` lists the events of the pass, such as the uses of weights. The events are numbered from `offset`. The
        result maps an event's number to the changes in bytes at that event: positive for an allocation, and negative
        for a release.
        """
        first_use: dict[Hashable, int] = {}
        for position, moment in enumerate(moments, offset):
            if moment.weight in self.units:
                first_use.setdefault(self.units[moment.weight], position)
        # A bucket lists the units that are prefetched together, and so share one buffer.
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
        for bucket in buckets:
            # A single weight outside the blocks is gathered in place, without a buffer.
            if len(bucket) > 1 or not isinstance(bucket[0], int):
                # Count the buffer from the first use of its first unit, when the weights are copied out of the buffer.
                # The buffer is freed at the first use of its last unit.
                size = sum(self.unit_bytes[unit] for unit in bucket)
                changes.setdefault(first_use[bucket[0]], []).append(size)
                changes.setdefault(first_use[bucket[-1]], []).append(-size)
        return changes

    def _gather(self, size: float) -> None:
        """Record that ZeRO-3 now has `size` bytes of parameters gathered, not counting the persistent parameters."""
        self.tally.add("parameters", size - self.gathered_bytes if self.gathers else 0)
        self.gathered_bytes = size

    def begin_forward(self) -> None:
        self.remaining_bytes, self.released_bytes = sum(self.unit_bytes[unit] for unit in self.last_use), 0

    def use(self, weight: int, moment: int) -> None:
        unit = self.units.get(weight)
        self.remaining_bytes -= self.released_bytes
        is_released = self.last_use.get(unit) == moment and (self.is_last_micro_batch or not self.stays_whole)
        self.released_bytes = self.unit_bytes[unit] if is_released else 0
        self._gather(max(min(self.remaining_bytes, self.live_limit), self.unit_bytes[unit]))
        for size in self.prefetch_buffers.get(moment, ()):
            self.tally.add("buffers", size)

    def gradient(self, weight: int) -> None:
        super().gradient(weight)
        if not self.defers_reduction:
            self._reduce(weight)

    def _reduce(self, weight: int) -> None:
        self.full_gradients.discard(weight)
        if self.add_to_bucket(weight):
            self.tally.add("gradients", -self.gradient_bytes[weight])

    def flush(self) -> None:
        is_interleaved = len(self.bucket) > 1 or self.filled % self.setup.replicas > 0
        # Interleaving the gradients by rank makes a copy.
        self.tally.add_temporary("buffers", self.filled * GRADIENT_WIDTH if is_interleaved else 0)
        if self.filled > self.capacity:
            self.tally.add("gradients", -self.filled * GRADIENT_WIDTH)
        self.bucket, self.filled = [], 0

    def end_backward(self) -> None:
        if self.defers_reduction and self.is_last_micro_batch:
            self._gather(0)
            for index in sorted(self.full_gradients):
                self._reduce(index)
        self.flush()
        if self.stays_whole:
            # The parameters stay gathered, so the step's later passes fetch nothing.
            self.prefetch_buffers = {}
        if self.is_last_micro_batch or not self.stays_whole:
            self._gather(0)

    def step(self) -> None:
        if self.setup.strategy.offload_optimizer != "none":
            return
        largest = max(self.elements[index] / self.holders[index] for index in self.trained)
        group = max(self._sub_groups())
        self.tally.add_temporary("buffers", NORM_WIDTH * largest)
        self.make_state()
        self.tally.add("gradients", 4 * group)
        self.update(group, group)
