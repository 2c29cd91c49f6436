"""A strategy is data: what is sharded, offloaded and split. Its names are presets."""

from dataclasses import dataclass
from typing import Literal

from ds_toolkit.errors import UserError, suggestion

Offload = Literal["none", "cpu", "nvme"]
# ZeRO hands an optimizer flat slices of parameters, which is the same training only if it treats each element alone.
_ELEMENTWISE_OPTIMIZERS = ("adamw_torch_fused", "adamw_torch", "sgd", "adagrad", "rmsprop")
_UNSHARDED_OPTIMIZERS = ("adafactor", "adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit")


@dataclass(frozen=True)
class Strategy:
    data_parallel: bool = True
    zero_stage: int = 0
    offload_optimizer: Offload = "none"
    offload_parameters: Offload = "none"
    split: Literal["none", "mp", "pipeline", "tp"] = "none"
    # The devices that hold one copy of the model between them.
    group_size: int = 1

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
    def is_in_process(self) -> bool:
        """Naive model parallelism with all of a replica's devices in one process, and not as ranks."""
        return self.split == "mp" and not self.uses_deepspeed

    @property
    def ranks_per_replica(self) -> int:
        return 1 if self.is_in_process else self.group_size

    @property
    def wants_fewest_micro_batches(self) -> bool:
        """From stage 2 on, every micro-batch exchanges the whole gradient."""
        return self.zero_stage >= 2

    @property
    def least_micro_batches(self) -> int:
        """S stages idle for S - 1 in M + S - 1 slots, so M = 4 S keeps them busy over four fifths of the time."""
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


def check_optimizer(name: str, strategy: Strategy) -> None:
    known = _ELEMENTWISE_OPTIMIZERS + _UNSHARDED_OPTIMIZERS
    if name not in known:
        raise UserError(f"--optim {name} is not supported.{suggestion(name, known)} Choose from {', '.join(known)}.")
    if strategy.uses_deepspeed and name in _UNSHARDED_OPTIMIZERS:
        raise UserError(
            f"--optim {name} looks at whole tensors, which ZeRO cuts up, so it would train another model. "
            f"Use --strategy ddp, or one of {', '.join(_ELEMENTWISE_OPTIMIZERS)}."
        )
    if strategy.uses_nvme and not name.startswith("adamw"):
        raise UserError(f"NVMe offload swaps Adam's state only. Drop --optim {name}, or use zero3-offload.")
