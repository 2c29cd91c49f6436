"""Simulate the memory of a job's steps under one strategy, and compare it with the memory that the devices have."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ds_toolkit.models.census import census
from ds_toolkit.planner.cluster import Cluster
from ds_toolkit.planner.memory import simulate_step
from ds_toolkit.planner.memory_models.base import MemoryModel, Setup
from ds_toolkit.planner.tracing.shapes import Shape
from ds_toolkit.planner.tracing.timeline import Share, Timeline
from ds_toolkit.train.job import Job

# Assumed memory beside the tensors. A GPU needs its CUDA context, NCCL's buffers, and slack for fragmentation. A CPU
# rank needs as much as a CUDA context for its libraries, and slack for malloc. Slack is a fraction of the tensors.
_CONTEXT_BYTES, _NCCL_BYTES, _GPU_SLACK, _CPU_SLACK = 600 * 2**20, 500 * 2**20, 0.05, 0.4


@dataclass
class Case:
    """Simulates the memory of a job's steps under one strategy.

    A `Case` holds what those simulations share: the traced model, and the part of the model on each pipeline stage.
    """

    job: Job
    cluster: Cluster
    timeline: Timeline
    setup: Setup
    # For each pipeline stage: its part of the model, and the memory of its smallest device.
    shares: list[Share]
    capacities: list[int]
    simulated: dict[Any, MemoryModel] = field(default_factory=dict)

    def simulate(self, stage: int, shapes: list[Shape], replica: int, has_stepped: bool = True) -> MemoryModel:
        """Simulate one rank's optimizer step over the micro-batches in `shapes`, and return the memory counts.

        `has_stepped` is false for a run's first step, before which the optimizer has no state.
        """
        strategy = self.job.strategy
        # Under sequence parallelism, a rank computes the loss on at most its own part of the tokens.
        shapes = [
            shape._replace(items=min(shape.items, -(-shape.tokens // strategy.sequence_size))) for shape in shapes
        ]
        in_flight = min(strategy.group_size - stage, len(shapes)) if strategy.is_pipelined else 1
        # Replicas differ in memory only under ZeRO-1 and ZeRO-2.
        key = (stage, tuple(shapes), replica if strategy.zero_stage in (1, 2) else 0, has_stepped)
        if key not in self.simulated:
            self.simulated[key] = simulate_step(
                self.timeline, self.shares[stage], self.setup, shapes, replica, in_flight, has_stepped
            )
        return self.simulated[key]

    def worst_case(self, shapes: list[Shape]) -> list[MemoryModel]:
        """Simulate a step over the micro-batches in `shapes`, and return one `MemoryModel` for each pipeline stage.

        If several ranks run a stage, the result is for the rank with the highest peak memory.
        """
        # Simulate only the first and the last replica, because their ZeRO partitions have the model's largest weights.
        ends = {0, self.setup.replicas - 1}
        by_stage = ([self.simulate(stage, shapes, replica) for replica in ends] for stage in range(len(self.shares)))
        return [max(memories, key=lambda memory: memory.tally.peak) for memories in by_stage]

    @property
    def ranks_per_node(self) -> int:
        return min(self.cluster.per_node, self.job.world.size)

    @cached_property
    def save_copy_bytes(self) -> float:
        """The bytes that the ranks of one node copy to host memory, to save a checkpoint in the background."""
        job, strategy, weights = self.job, self.job.strategy, self.timeline.weights
        if job.has_adapter or strategy.uses_nvme:
            return 0
        trained_width = 4 + (0 if job.settings.value("save_only_model") else self.setup.state_width)
        size = sum(weight.elements * (trained_width if weight.is_trained else weight.width) for weight in weights)
        if strategy.shards_tensors or strategy.shards_experts:
            # The timeline has only one rank's slice of each split weight.
            size *= census(job.meta_model()).total / sum(weight.elements for weight in weights)
        return size / self.cluster.nodes

    def tightest(self, memories: list[MemoryModel]) -> tuple[float, int]:
        """Find the pipeline stage whose device is fullest, and return that device's peak bytes and available bytes."""
        peaks = [memory.tally.peak for memory in memories]
        return max(zip(peaks, self.capacities, strict=True), key=lambda pair: pair[0] / pair[1])

    def fills(self, memories: list[MemoryModel]) -> tuple[float, float]:
        """Return two ratios of needed to available memory: first for the fullest device, and then for the host."""
        needed, capacity = self.tightest(memories)
        needed += self.allowance(needed)
        offloaded = self.ranks_per_node * max(memory.host_bytes for memory in memories)
        host = offloaded if self.cluster.on_gpus else offloaded + self.ranks_per_node * needed
        return needed / capacity, host / self.cluster.host_bytes

    def allowance(self, peak: float) -> float:
        """Estimate the bytes that a rank needs in addition to its tensors, whose peak is `peak` bytes.

        For a GPU, the estimate covers the CUDA context, NCCL's buffers and fragmentation. For a CPU rank, the estimate
        covers the libraries and malloc's overhead.

        With --memory_limit, the estimate includes only the memory that counts towards that limit. For a GPU, that is
        the fragmentation. For a CPU rank, the estimate is then zero.
        """
        if self.job.settings.memory_limit:
            return _GPU_SLACK * peak if self.cluster.on_gpus else 0
        if self.cluster.on_gpus:
            return _CONTEXT_BYTES + (_NCCL_BYTES if self.job.world.size > 1 else 0) + _GPU_SLACK * peak
        return _CONTEXT_BYTES + _CPU_SLACK * peak
