"""Predict the memory of a step under ZeRO-1 and ZeRO-2, following DeepSpeed's `stage_1_and_2.py`."""

from ds_toolkit.planner.memory_models.base import GRADIENT_WIDTH, NORM_WIDTH, MemoryModel, pinned_excess
from ds_toolkit.planner.tracing.timeline import Share


class Zero12(MemoryModel):
    """Counts the memory of a simulated optimizer step under ZeRO-1 or ZeRO-2.

    ZeRO reduces gradients in buckets. In fp32, a rank then keeps the full gradient of every parameter that overlaps the
    rank's partition. In half precision, the rank adds the reduced gradients to one flat buffer of the partition's size.
    """

    def start(self, share: Share) -> float:
        setup, self.partition = self.setup, 0.0
        # For each weight that overlaps this rank's partition, the elements in the overlap.
        self.owned_elements: dict[int, float] = {}
        # The flat buffers that no gradient has reached yet, and that are therefore not allocated. Each parameter
        # group has one. The key is the number of ranks that shard the group.
        self.pending_buffers: dict[int, float] = {}
        # Under expert parallelism, the experts form a separate parameter group.
        for holders in {self.holders[index] for index in self.trained}:
            group = [index for index in self.trained if self.holders[index] == holders]
            partition = sum(self.elements[index] for index in group) / holders
            start = -(self.replica * holders // setup.replicas) * partition
            for index in group:
                if (overlap := min(start + self.elements[index], partition) - max(start, 0)) > 0:
                    self.owned_elements[index] = overlap
                start += self.elements[index]
            self.partition += partition
            self.pending_buffers[holders] = partition * GRADIENT_WIDTH
        self.overlaps_comm = bool(setup.zero.get("overlap_comm"))
        self.bucket_bytes = 0.0
        self.has_partition = False
        self.has_flat_buffer = self.width < 4 and not setup.strategy.offloads
        self.tally.add("parameters", sum(self.bytes.values()))
        if not setup.strategy.offloads:
            self.tally.add("optimizer", 4 * self.partition)
            return self.partition * setup.state_width
        # Pinned on the host: the fp32 master weights, their gradient, and the weights that are copied to the device.
        # In fp32 there is also a buffer that accumulates the gradients of the micro-batches.
        pinned_widths = [4, 4, self.width, GRADIENT_WIDTH] if self.width == 4 else [4, 4, self.width]
        self.host_bytes = self.partition * (sum(pinned_widths) + setup.state_width)
        self.host_bytes += pinned_excess(setup, [self.partition * width for width in pinned_widths])
        self.tally.add("buffers", max(self.gradient_bytes[index] for index in self.trained))
        return 0

    def gradient(self, weight: int) -> None:
        super().gradient(weight)
        if self.defers_reduction:
            return
        if not self.bucket_bytes:
            self._add_buckets(2 if self.overlaps_comm else 1)
        if self.setup.strategy.zero_stage == 2 or (self.is_last_micro_batch and self.overlaps_comm):
            self._reduce(weight)

    def _add_buckets(self, count: int) -> None:
        self.bucket_bytes += count * self.capacity * GRADIENT_WIDTH
        self.tally.add("buffers", count * self.capacity * GRADIENT_WIDTH)

    def _drop(self, weight: int) -> None:
        if weight in self.full_gradients:
            self.full_gradients.remove(weight)
            self.tally.add("gradients", -self.gradient_bytes[weight])

    def _reduce(self, weight: int) -> None:
        if self.add_to_bucket(weight):
            self._drop(weight)
        elif self.setup.strategy.offloads:
            self.tally.add_temporary("gradients", self.gradient_bytes[weight])

    def flush(self) -> None:
        strategy, owned = self.setup.strategy, [index for index in self.bucket if index in self.owned_elements]
        if self.has_flat_buffer:
            self.tally.add("gradients", sum(self.pending_buffers.pop(self.holders[index], 0) for index in owned))
        # DeepSpeed concatenates several slices of the bucket into a copy. There is one slice per receiving rank, or,
        # with a flat buffer, one per parameter.
        has_other_ranks = sum(self.owned_elements[index] for index in owned) < self.filled
        if owned and self.filled <= self.capacity and (has_other_ranks or (self.has_flat_buffer and len(owned) > 1)):
            self.tally.add_temporary("buffers", self.filled * GRADIENT_WIDTH)
        if owned and strategy.offloads and self.is_last_micro_batch:
            self.tally.add_temporary("buffers", NORM_WIDTH * max(self.owned_elements[index] for index in owned))
        elif owned and not (strategy.offloads or self.has_flat_buffer or self.has_partition):
            self.has_partition = True
            self.tally.add("gradients", self._partition_bytes)
        drops_owned, drops_others = not (strategy.offloads or self.has_flat_buffer), strategy.zero_stage == 2
        for index in self.bucket:
            if (drops_owned and index in self.owned_elements) or (drops_others and index not in self.owned_elements):
                self._drop(index)
        self.bucket, self.filled = [], 0

    @property
    def _partition_bytes(self) -> float:
        """The bytes of gradients that stay on the device after they have been reduced."""
        if self.setup.strategy.offloads:
            return 0
        if self.has_flat_buffer:
            return self.partition * GRADIENT_WIDTH
        return sum(self.gradient_bytes[index] for index in self.owned_elements)

    def end_backward(self) -> None:
        if (self.setup.strategy.zero_stage == 1 or self.defers_reduction) and not self.is_last_micro_batch:
            return
        if (self.setup.strategy.zero_stage == 1 and not self.overlaps_comm) or self.defers_reduction:
            if self.defers_reduction or self.setup.strategy.has_stages:
                self._add_buckets(2 if self.defers_reduction and self.overlaps_comm else 1)
            # Reduce one parameter group after the other. The experts come last under expert parallelism.
            for index in sorted(self.trained, key=lambda index: -self.holders[index]):
                self._reduce(index)
        self.flush()
        # The first micro-batch's gradient partition stays in memory, and later micro-batches are added to it.
        self.tally.set("gradients", self._partition_bytes)
        self.tally.add("buffers", -self.bucket_bytes)
        self.full_gradients, self.bucket_bytes, self.has_partition = set(), 0, False

    def step(self) -> None:
        if self.setup.strategy.offloads:
            return
        self.tally.add_temporary("buffers", NORM_WIDTH * max(self.owned_elements.values(), default=0))
        if not self.has_flat_buffer:
            # The partition's gradients are concatenated into one tensor.
            self.tally.add_temporary("gradients", self.partition * GRADIENT_WIDTH)
        self.tally.set("gradients", self.partition * GRADIENT_WIDTH)
        self.make_state()
        self.update(self.partition, self.partition)
