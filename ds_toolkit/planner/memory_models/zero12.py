"""ZeRO-1 and ZeRO-2, after DeepSpeed's `stage_1_and_2.py`."""

from ds_toolkit.planner.memory_models.base import NORM_WIDTH, MemoryModel
from ds_toolkit.planner.timeline import Share


class Zero12(MemoryModel):
    """The memory of ZeRO-1 and ZeRO-2.

    Gradients pass through buckets. A rank then keeps whole those of the parameters that reach into its partition.
    """

    def start(self, share: Share) -> float:
        setup, self.partition = self.setup, 0.0
        self.own: dict[int, float] = {}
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
        self.overlaps = bool(setup.zero.get("overlap_comm"))
        self.bucket_bytes = 0.0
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
        if self.defers:
            return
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
        if self.add_to_bucket(weight):
            self._drop(weight)
        elif self.setup.strategy.offloads:
            self.tally.briefly("gradients", self.bytes[weight])

    def flush(self) -> None:
        strategy, owned = self.setup.strategy, [index for index in self.bucket if index in self.own]
        if owned and sum(self.own[index] for index in owned) < self.filled <= self.capacity:
            # Slices for several ranks are joined into a copy.
            self.tally.briefly("buffers", self.filled * self.width)
        if owned and strategy.offloads and self.is_last:
            self.tally.briefly("buffers", NORM_WIDTH * max(self.own[index] for index in owned))
        elif owned and not strategy.offloads and not self.has_partition:
            self.has_partition = True
            self.tally.add("gradients", sum(self.bytes[index] for index in self.own))
        for index in self.bucket:
            if not strategy.offloads if index in self.own else strategy.zero_stage == 2:
                self._drop(index)
        self.bucket, self.filled = [], 0

    def end_backward(self) -> None:
        if (self.setup.strategy.zero_stage == 1 or self.defers) and not self.is_last:
            return
        if (self.setup.strategy.zero_stage == 1 and not self.overlaps) or self.defers:
            self._add_buckets(1 + self.overlaps if self.defers else self.setup.strategy.has_stages)
            for index in self.trained:
                self._reduce(index)
        self.flush()
        # The first micro-batch's partition stays, and the later ones are added to it.
        kept = 0 if self.setup.strategy.offloads else sum(self.bytes[index] for index in self.own)
        self.tally.set("gradients", kept)
        self.tally.add("buffers", -self.bucket_bytes)
        self.whole, self.bucket_bytes, self.has_partition = set(), 0, False

    def step(self) -> None:
        if self.setup.strategy.offloads:
            return
        self.tally.briefly("buffers", NORM_WIDTH * max(self.own.values(), default=0))
        # The partition is joined into one tensor, and that is cast for the masters.
        self.tally.briefly("gradients", self.partition * (self.width + 4 * (self.width < 4)))
        self.tally.set("gradients", 4 * self.partition)
        self.make_state()
        self.update(self.partition, self.partition)
