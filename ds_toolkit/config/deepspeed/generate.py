"""Generate a strategy's DeepSpeed config, with buffers that are sized for the model and the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ds_toolkit.config.strategy import Strategy

AUTO = "auto"
Config = dict[str, Any]


@dataclass(frozen=True)
class Sizing:
    """The model's dimensions and the device's memory, from which ZeRO's bucket and buffer sizes are computed."""

    hidden_size: int
    vocab_size: int
    device_memory: int | None = None
    # The elements of the largest tensor that holds all of a layer's experts.
    expert_elements: int = 0

    @classmethod
    def of(cls, model_config: Mapping[str, Any], device_memory: int | None) -> "Sizing | None":
        """Read a model's dimensions from its config.json. Return None if the hidden size cannot be found there."""
        text = model_config.get("text_config") or model_config
        width = next(
            (text[key] for key in ("hidden_size", "d_model", "n_embd", "n_embed", "dim") if text.get(key)), None
        )
        experts, inner = (
            next((text[key] for key in keys if type(text.get(key)) is int), 0)
            for keys in (
                ("num_local_experts", "num_experts", "n_routed_experts"),
                ("moe_intermediate_size", "intermediate_size"),
            )
        )
        return cls(width, text.get("vocab_size") or 0, device_memory, 2 * experts * inner * width) if width else None

    def values(self) -> dict[str, int]:
        """Return ZeRO's bucket and buffer sizes, in elements, by their keys in `zero_optimization`."""
        # A block has about 12 * hidden_size^2 parameters. Collectives of that size use nearly all of the bandwidth and
        # still overlap with the next block's compute. At four bytes an element, a bucket takes at most 1/64 of the
        # device.
        block = 12 * self.hidden_size**2
        bucket = min(block, self.device_memory // 256 if self.device_memory else 2**28)
        # DeepSpeed asserts that the bucket size is even.
        bucket += bucket % 2
        # Let the parameters that stay gathered from the forward to the backward pass take 1/8 of the device's memory,
        # because they are then fetched once instead of twice.
        live = self.device_memory // 32 if self.device_memory else 10**9
        return {
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
            "stage3_prefetch_bucket_size": bucket,
            # Biases and norm weights stay unsharded, because they are too small for an all-gather each.
            "stage3_param_persistence_threshold": 10 * self.hidden_size,
            "stage3_max_live_parameters": live,
            "stage3_max_reuse_distance": live,
            # The optimizer steps through its shard in groups of this size, and needs buffers of the same size.
            "sub_group_size": 2 * bucket,
            # An NVMe buffer must hold the largest parameter's shard. The embedding gets room for added tokens.
            "buffer_size": max(block, (self.vocab_size + 1024) * self.hidden_size, self.expert_elements),
        }


def generate(strategy: Strategy, sizing: Sizing | None = None, nvme_path: str | None = None) -> Config:
    """Return a strategy's DeepSpeed config.

    Values that depend on the run, or on a model that is not known yet, are left as "auto".
    """
    zero: Config = {
        "stage": strategy.zero_stage,
        "overlap_comm": not strategy.has_stages,
        "contiguous_gradients": True,
        "reduce_bucket_size": AUTO,
    }
    if strategy.shards_parameters:
        zero |= {
            "stage3_prefetch_bucket_size": AUTO,
            "stage3_param_persistence_threshold": AUTO,
            "stage3_max_live_parameters": AUTO,
            "stage3_max_reuse_distance": AUTO,
            "sub_group_size": AUTO,
            "stage3_gather_16bit_weights_on_model_save": True,
        }
    else:
        zero["allgather_bucket_size"] = AUTO
    for key, device in (
        ("offload_optimizer", strategy.offload_optimizer),
        ("offload_param", strategy.offload_parameters),
    ):
        if device != "none":
            zero[key] = {"device": device, "pin_memory": True}
        if device == "nvme":
            zero[key]["nvme_path"] = nvme_path or AUTO
    if strategy.offload_parameters == "nvme":
        zero["offload_param"]["buffer_size"] = AUTO
    layouts: dict[str, Config] = {
        "pipeline": {"pipeline": {"stages": AUTO}},
        "tp": {"tensor_parallel": {"autotp_size": AUTO}},
    }
    return {
        **layouts.get(strategy.split, {}),
        "zero_optimization": fill_auto(zero, sizing.values()) if sizing else zero,
        "bf16": {"enabled": AUTO},
        "fp16": {"enabled": AUTO},
        "gradient_clipping": AUTO,
        "train_batch_size": AUTO,
        "train_micro_batch_size_per_gpu": AUTO,
        "gradient_accumulation_steps": AUTO,
    }


def fill_auto(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a copy of a DeepSpeed config whose "auto" values are filled in from `values`, at any depth.

    For example, `values={"stages": 4}` turns `"stages": "auto"` into `"stages": 4`. A key that is missing from `values`
    stays "auto".
    """
    return {
        key: fill_auto(value, values) if isinstance(value, dict) else values.get(key, AUTO) if value == AUTO else value
        for key, value in config.items()
    }
