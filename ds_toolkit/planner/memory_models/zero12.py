"""ZeRO-1 and ZeRO-2, after DeepSpeed's `stage_1_and_2.py`."""

from ds_toolkit.planner.memory_models.base import GRADIENT_WIDTH, NORM_WIDTH, MemoryModel
from ds_toolkit.planner.pinned import pinned_excess
from ds_toolkit.planner.tracing.timeline import Share


class Zero12(MemoryModel):
    """The memory of ZeRO-1 and ZeRO-2.

    Gradients pass through buckets. In fp32 a rank then keeps whole those of the parameters that reach into its
    partition. In half precision it adds them to one flat buffer of the partition's size.
    """

    def start(self, share: Share) -> float:
        setup, self.partition = self.setup, 0.0
        self.own: dict[int, float] = {}
        # The size of each group's flat buffer, by the group's holders, until the first gradient is added to it.
        self.unmade_buffers: dict[int, float] = {}
        # Divided experts are a group of their own.
        for holders in {self.holders[index] for index in self.trained}:
            group = [index for index in self.trained if self.holders[index] == holders]
            partition = sum(self.elements[index] for index in group) / holders
            start = -(self.replica * holders // setup.replicas) * partition
            for index in group:
                if (overlap := min(start + self.elements[index], partition) - max(start, 0)) > 0:
                    self.own[index] = overlap
                start += self.elements[index]
            self.partition += partition
            self.unmade_buffers[holders] = partition * GRADIENT_WIDTH
        self.overlaps = bool(setup.zero.get("overlap_comm"))
        self.bucket_bytes = 0.0
        self.has_partition = False
        self.has_flat_buffer = self.width < 4 and not setup.strategy.offloads
        self.tally.add("parameters", sum(self.bytes.values()))
        if not setup.strategy.offloads:
            self.tally.add("optimizer", 4 * self.partition)
            return self.partition * setup.state_width
        # The masters and their gradient, the weights on their way to the device, and in fp32 the micro-batches' sum.
        self.host_bytes = self.partition * (8 + setup.state_width + self.width + GRADIENT_WIDTH * (self.width == 4))
        pinned_widths = [4, 4, self.width, GRADIENT_WIDTH] if self.width == 4 else [4, 4, self.width]
        self.host_bytes += pinned_excess(setup, [self.partition * width for width in pinned_widths])
        self.tally.add("buffers", max(self.gradient_bytes[index] for index in self.trained))
        return 0

    def gradient(self, weight: int) -> None:
        super().gradient(weight)
        if self.defers:
            return
        if not self.bucket_bytes:
            self._add_buckets(1 + self.overlaps)
        if self.setup.strategy.zero_stage == 2 or (self.is_last and self.overlaps):
            self._reduce(weight)

    def _add_buckets(self, count: int) -> None:
        self.bucket_bytes += count * self.capacity * GRADIENT_WIDTH
        self.tally.add("buffers", count * self.capacity * GRADIENT_WIDTH)

    def _drop(self, weight: int) -> None:
        if weight in self.whole:
            self.whole.remove(weight)
            self.tally.add("gradients", -self.gradient_bytes[weight])

    def _reduce(self, weight: int) -> None:
        if self.add_to_bucket(weight):
            self._drop(weight)
        elif self.setup.strategy.offloads:
            self.tally.briefly("gradients", self.gradient_bytes[weight])

    def flush(self) -> None:
        strategy, owned = self.setup.strategy, [index for index in self.bucket if index in self.own]
        if self.has_flat_buffer:
            self.tally.add("gradients", sum(self.unmade_buffers.pop(self.holders[index], 0) for index in owned))
        # Slices for several ranks are joined into a copy. For a flat buffer, each parameter is a slice.
        is_for_several = sum(self.own[index] for index in owned) < self.filled
        if owned and self.filled <= self.capacity and (is_for_several or (self.has_flat_buffer and len(owned) > 1)):
            self.tally.briefly("buffers", self.filled * GRADIENT_WIDTH)
        if owned and strategy.offloads and self.is_last:
            self.tally.briefly("buffers", NORM_WIDTH * max(self.own[index] for index in owned))
        elif owned and not (strategy.offloads or self.has_flat_buffer or self.has_partition):
            self.has_partition = True
            self.tally.add("gradients", self._partition_bytes)
        drops_own = not (strategy.offloads or self.has_flat_buffer)
        for index in self.bucket:
            if drops_own if index in self.own else strategy.zero_stage == 2:
                self._drop(index)
        self.bucket, self.filled = [], 0

    @property
    def _partition_bytes(self) -> float:
        """What the device keeps of the gradients once they are reduced."""
        if self.setup.strategy.offloads:
            return 0
        if self.has_flat_buffer:
            return self.partition * GRADIENT_WIDTH
        return sum(self.gradient_bytes[index] for index in self.own)

    def end_backward(self) -> None:
        if (self.setup.strategy.zero_stage == 1 or self.defers) and not self.is_last:
            return
        if (self.setup.strategy.zero_stage == 1 and not self.overlaps) or self.defers:
            self._add_buckets(1 + self.overlaps if self.defers else self.setup.strategy.has_stages)
            # Group by group, with divided experts last.
            for index in sorted(self.trained, key=lambda index: -self.holders[index]):
                self._reduce(index)
        self.flush()
        # The first micro-batch's partition stays, and the later ones are added to it.
        self.tally.set("gradients", self._partition_bytes)
        self.tally.add("buffers", -self.bucket_bytes)
        self.whole, self.bucket_bytes, self.has_partition = set(), 0, False

    def step(self) -> None:
        if self.setup.strategy.offloads:
            return
        self.tally.briefly("buffers", NORM_WIDTH * max(self.own.values(), default=0))
        if not self.has_flat_buffer:
            # The partition is joined into one tensor.
            self.tally.briefly("gradients", self.partition * GRADIENT_WIDTH)
        self.tally.set("gradients", self.partition * GRADIENT_WIDTH)
        self.make_state()
        self.update(self.partition, self.partition)
