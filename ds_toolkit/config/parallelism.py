"""Derive from the flags which kind of model parallelism a run uses, and over how many devices."""

import re
from dataclasses import replace
from typing import Any

from ds_toolkit.config.exclusions import STAGES, TENSORS, require_compatible
from ds_toolkit.config.limits import MOST_BYTES
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.settings_file import load_yaml
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.errors import UserError
from ds_toolkit.utils.files import read_settings_text, require_file
from ds_toolkit.utils.notices import notify


def read_device_map(text: str) -> Any:
    """Parse the value of --device_map, which is either JSON or YAML text, or the path of a file with such text.

    JSON is parsed as YAML too, because YAML allows unquoted numbers as keys.
    """
    name = "Cannot read --device_map"
    if not text.lstrip().startswith("{"):
        require_file(text, "--device_map")
        name, text = f"{name} {text}", read_settings_text(text, MOST_BYTES)
    # JSON allows tabs, and a colon without a space after it. YAML allows neither.
    return load_yaml(text.replace(":", ": ").replace("\t", " "), name, "Write it as {0: [0, 1], 1: [2, 3]}.")


def device_number(key: object) -> int | None:
    """Convert a key of --device_map, such as 0 or "0", to a device index. Return None for any other kind of key."""
    return int(str(key)) if re.fullmatch(r"\d{1,9}", str(key)) else None


def _devices_in(device_map: Any) -> set[str]:
    if not isinstance(device_map, dict):
        return set()
    nested = [value for value in device_map.values() if isinstance(value, dict)]
    return {str(device) for stack in nested or [device_map] for device in stack}


def with_split(strategy: Strategy, settings: Settings) -> Strategy:
    """Return the strategy with the model parallelism that flags such as --pipeline_stages ask for.

    Flags that cannot be used with the resulting strategy are refused.
    """
    wants_stages = strategy.has_stages or bool(settings.device_map) or (settings.pipeline_stages or 1) > 1
    wants_shards = strategy.shards_tensors or (settings.tensor_parallel or 1) > 1
    strategy = replace(
        strategy,
        expert_size=settings.expert_parallel or strategy.expert_size,
        sequence_size=settings.sequence_parallel or strategy.sequence_size,
    )
    if strategy.split == "none" and (wants_stages or wants_shards):
        is_pipelined = settings.pipeline_stages or not settings.device_map
        strategy = replace(strategy, split="tp" if wants_shards else "pipeline" if is_pipelined else "mp")
    if strategy.is_split or strategy.shards_experts:
        # Use at least ZeRO-1, because without ZeRO DeepSpeed clips gradients by the first stage's norm alone, and does
        # not report the norm.
        strategy = replace(strategy, zero_stage=max(1, strategy.zero_stage))
    # Check naive model parallelism as if it had no ZeRO, because `with_group_size` may still run it in one process.
    checked = replace(strategy, zero_stage=0) if strategy.is_naive and strategy.zero_stage == 1 else strategy
    requested = {STAGES: wants_stages, TENSORS: wants_shards}
    require_compatible(settings, {feature: feature.name for feature, is_on in requested.items() if is_on}, checked)
    return strategy


def with_group_size(strategy: Strategy, settings: Settings, ranks: int, gpus_per_rank: int) -> Strategy:
    """Return the model-parallel strategy with `group_size` set: how many devices hold one copy of the model."""
    flag = strategy.size_flag
    size: int | None = getattr(settings, flag)
    if settings.device_map:
        named = _devices_in(read_device_map(settings.device_map))
        mapped = 1 + max((device_number(device) or 0 for device in named), default=0)
        if size not in (None, mapped):
            raise UserError(f"--pipeline_stages is {size}, but --device_map uses {mapped} devices. Drop one of them.")
        flag, size = "device_map", mapped
    if strategy.is_naive and 1 < (size or (gpus_per_rank if ranks == 1 else 0)) <= gpus_per_rank:
        # Each rank has enough GPUs for a whole replica.
        return replace(strategy, zero_stage=0, data_parallel=ranks > 1, group_size=size or gpus_per_rank)
    size = size or ranks
    if ranks % size:
        raise UserError(
            f"--{flag} spreads the model over {size} devices, and there {'is 1' if ranks == 1 else f'are {ranks}'} to "
            f"run on. Start {size} ranks, or a multiple for replicas: --devices {size}."
        )
    if size == 1:
        notify(f"With one device per replica, {strategy.name} has nothing to split. Start more ranks with --devices.")
    return replace(strategy, group_size=size)
