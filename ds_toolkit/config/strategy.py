"""Describe a parallelism strategy as plain data: its ZeRO stage, its offloading and its model parallelism.

`PRESETS` maps the values of --strategy to such descriptions.
"""

from dataclasses import dataclass, replace
from typing import Literal

from ds_toolkit.errors import UserError, suggestion

Offload = Literal["none", "cpu", "nvme"]
# The optimizers that read whole tensors, each with its bytes of state per parameter. ZeRO gives an optimizer flat
# slices of the parameters, so it would change the result of these optimizers.
WHOLE_TENSOR_OPTIMIZERS = {
    # Adafactor keeps only a row and a column for each matrix, which counts as 0.
    "adafactor": 0,
    # 8-bit Adam keeps two bytes per parameter, and two fp32 scales for every 256 parameters.
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), 2 + 8 / 256),
    "paged_adamw_32bit": 8,
}
# All supported optimizers, each with its bytes of state per parameter. The optimizers named here are elementwise.
_OPTIMIZERS = {"adamw_torch_fused": 8, "adamw_torch": 8, "sgd": 0, "adagrad": 4, "rmsprop": 4} | WHOLE_TENSOR_OPTIMIZERS


@dataclass(frozen=True)
class ParallelDims:
    """The sizes of a job's data, pipeline, tensor, expert and sequence parallelism, and one rank's number.

    A replica is one data-parallel copy of the model. Ranks are numbered as in DeepSpeed: rank = (stage x `data` +
    replica) x `tensor` + shard, where shard is the rank's tensor-parallel index. If one process runs all stages of the
    model, `pipeline` is 1.

    Under expert parallelism, `expert` consecutive replicas divide a MoE model's experts among themselves.

    Under sequence parallelism, a replica has `sequence` ranks. Each of them holds the whole model and processes a part
    of the tokens.
    """

    data: int
    pipeline: int
    tensor: int
    rank: int
    expert: int = 1
    sequence: int = 1

    @property
    def shards(self) -> int:
        """The number of tensor-parallel or sequence-parallel ranks in one pipeline stage of one replica."""
        return self.tensor * self.sequence

    @property
    def stage(self) -> int:
        return self.rank // (self.data * self.shards)

    @property
    def replica(self) -> int:
        return self.rank // self.shards % self.data

    @property
    def shard(self) -> int:
        return self.rank % self.shards

    def rank_at(self, stage: int, replica: int) -> int:
        """Return the number of this rank's counterpart in the given pipeline stage and data-parallel replica.

        The counterpart is the rank with the same tensor-parallel or sequence-parallel index.
        """
        return (stage * self.data + replica) * self.shards + self.shard

    @property
    def data_group(self) -> tuple[int, ...]:
        """The ranks that hold the same part of the model as this rank. ZeRO shards that part among them."""
        count = self.data * self.shards
        return tuple(range(self.stage * count + self.rank % self.tensor, (self.stage + 1) * count, self.tensor))

    @property
    def expert_shard(self) -> int:
        return self.replica % self.expert

    @property
    def expert_data_group(self) -> tuple[int, ...]:
        """The ranks that hold the same experts as this rank."""
        return self.data_group[self.expert_shard :: self.expert]

    @property
    def pipeline_group(self) -> list[int]:
        """The ranks of this rank's pipeline, in the order of their stages."""
        return [self.rank_at(stage, self.replica) for stage in range(self.pipeline)]


@dataclass(frozen=True)
class Strategy:
    """How a job spreads its model, gradients and optimizer state over devices."""

    data_parallel: bool = True
    zero_stage: int = 0
    offload_optimizer: Offload = "none"
    offload_parameters: Offload = "none"
    split: Literal["none", "mp", "pipeline", "tp"] = "none"
    # The number of devices that together hold one copy of the model.
    group_size: int = 1
    # The number of replicas that together hold one copy of a MoE model's experts.
    expert_size: int = 1
    # The number of ranks over which a micro-batch's tokens are split.
    sequence_size: int = 1

    @property
    def name(self) -> str:
        if self.split != "none":
            return self.split
        if not self.uses_deepspeed:
            return "ddp" if self.data_parallel else "single"
        suffix = "-nvme" if self.uses_nvme else "-offload" if self.offloads else ""
        return f"zero{self.zero_stage}{suffix}"

    @property
    def uses_deepspeed(self) -> bool:
        return self.zero_stage > 0

    @property
    def shards_parameters(self) -> bool:
        return self.zero_stage == 3

    @property
    def offloads(self) -> bool:
        return (self.offload_optimizer, self.offload_parameters) != ("none", "none")

    @property
    def uses_nvme(self) -> bool:
        return "nvme" in (self.offload_optimizer, self.offload_parameters)

    @property
    def has_stages(self) -> bool:
        return self.split in ("mp", "pipeline")

    @property
    def is_split(self) -> bool:
        return self.split != "none"

    @property
    def shards_tensors(self) -> bool:
        return self.split == "tp"

    @property
    def shards_experts(self) -> bool:
        return self.expert_size > 1

    @property
    def splits_tokens(self) -> bool:
        return self.sequence_size > 1

    def with_sizes_of(self, other: "Strategy") -> "Strategy":
        """Return a copy of this strategy that has the expert-parallel and sequence-parallel sizes of `other`."""
        return replace(self, expert_size=other.expert_size, sequence_size=other.sequence_size)

    @property
    def is_pipelined(self) -> bool:
        """Whether this is pipeline parallelism, in which the stages work on different micro-batches at once."""
        return self.split == "pipeline"

    @property
    def is_naive(self) -> bool:
        """Whether this is naive model parallelism, in which only one stage works at a time."""
        return self.split == "mp"

    @property
    def tensor_size(self) -> int:
        return self.group_size if self.shards_tensors else 1

    @property
    def stage_count(self) -> int:
        return self.group_size if self.has_stages else 1

    @property
    def devices_per_rank(self) -> int:
        return self.group_size if self.is_in_process else 1

    @property
    def size_flag(self) -> str:
        """The name of the flag that sets how many devices share one copy of the model under this strategy."""
        return "tensor_parallel" if self.shards_tensors else "pipeline_stages"

    def dims(self, ranks: int, rank: int) -> ParallelDims:
        pipeline = self.stage_count // self.devices_per_rank
        replicas = ranks // self.ranks_per_replica
        return ParallelDims(replicas, pipeline, self.tensor_size, rank, self.expert_size, self.sequence_size)

    @property
    def is_in_process(self) -> bool:
        """Whether this is naive model parallelism in which one process drives all devices of a replica."""
        return self.split == "mp" and not self.uses_deepspeed

    @property
    def ranks_per_replica(self) -> int:
        return 1 if self.is_in_process else self.group_size * self.sequence_size

    @property
    def shards_gradients(self) -> bool:
        """Whether a rank keeps only its shard of the gradients, as under ZeRO-2 and ZeRO-3.

        By default, these ZeRO stages reduce the gradients after every micro-batch.
        """
        return self.zero_stage >= 2

    @property
    def least_micro_batches(self) -> int:
        """The fewest micro-batches that a step should have to keep a pipeline busy, or 1 without a pipeline.

        With S stages and M micro-batches, a stage is idle in S - 1 of M + S - 1 time slots. So M = 4 S keeps the stages
        busy for more than four fifths of the time.
        """
        return 4 * self.group_size if self.split == "pipeline" and self.group_size > 1 else 1


PRESETS = {
    strategy.name: strategy
    for strategy in (
        Strategy(data_parallel=False),
        Strategy(),
        Strategy(zero_stage=1),
        Strategy(zero_stage=2),
        Strategy(zero_stage=3),
        Strategy(zero_stage=2, offload_optimizer="cpu"),
        Strategy(zero_stage=3, offload_optimizer="cpu", offload_parameters="cpu"),
        Strategy(zero_stage=3, offload_optimizer="nvme", offload_parameters="nvme"),
        Strategy(zero_stage=1, split="mp"),
        Strategy(zero_stage=1, split="pipeline"),
        Strategy(zero_stage=1, split="tp"),
    )
}


def preset(name: str) -> Strategy:
    if name not in PRESETS:
        raise UserError(f"There is no strategy {name!r}.{suggestion(name, PRESETS)} Choose from {', '.join(PRESETS)}.")
    return PRESETS[name]


def require_nvme(strategy: Strategy) -> None:
    """Refuse --nvme_path under a strategy that does not offload to NVMe."""
    if not strategy.uses_nvme:
        raise UserError(f"--nvme_path does nothing under {strategy.name}. Use --strategy zero3-nvme, or drop it.")


def require_known_optimizer(name: str) -> None:
    if name not in _OPTIMIZERS:
        raise UserError(
            f"--optim {name} is not supported.{suggestion(name, _OPTIMIZERS)} Choose from {', '.join(_OPTIMIZERS)}."
        )


def state_width(optimizer: str) -> float:
    """Return the bytes of optimizer state per trained parameter."""
    return _OPTIMIZERS[optimizer]
