"""What the check runs in processes of their own, besides the arms."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from gpu_check.shapes import Shape
from peers.arms import toolkit_flags
from peers.workloads import MAX_LENGTH
from tokenizers import Tokenizer, models

from ds_toolkit import plan as answer
from ds_toolkit.bench import machine
from ds_toolkit.config import defaults
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.distributed import launch
from ds_toolkit.models.inspect.flops import forward_flops
from ds_toolkit.models.inspect.meta_model import traceable_meta_model
from ds_toolkit.planner import cards
from ds_toolkit.planner.cluster import this_machine
from ds_toolkit.planner.predict import Planner
from ds_toolkit.planner.tune import tune
from ds_toolkit.utils import hardware, nvml


def _describe_model(shape: Shape, folder: Path) -> Any:
    """Write its config, and a tokenizer that only pads: the rows are tokens already."""
    config = transformers.AutoConfig.from_pretrained(shape.config)
    config.max_position_embeddings = max(config.max_position_embeddings, MAX_LENGTH)
    config.save_pretrained(folder)
    backend = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>"))
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    return config


def set_up(shape: Shape, folder: Path) -> dict[str, Any]:
    """Write the model with random weights, once for all arms. Returns what MFU is reckoned from, and the machine."""
    world, config = launch.join_world(Settings(), PRESETS["single"]), _describe_model(shape, folder)
    torch.manual_seed(0)
    with world.device:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    rows = shape.rows()
    sizes = np.array([(len(row["input_ids"]), 0) for row in rows])
    learnt = np.array([sum(label != -100 for label in row["labels"]) for row in rows])
    forward = forward_flops(traceable_meta_model(transformers.AutoModelForCausalLM, config), sizes, learnt).sum()
    measured = machine.survey(world, ["bf16"])["devices"][0]["matmul_flops"]["bf16"]
    return {
        "flops_per_token": float((2 if shape.lora_rank else 3) * forward / sizes.sum()),
        "peak_flops": 1e12 * cards.detect_datasheet(world.device)[0].half if world.device.type == "cuda" else measured,
        "matmul_flops": measured,
        "hardware": hardware.describe(world.device) | {"driver": nvml.driver_version()},
        "versions": hardware.versions(),
    }


def predict(shape: Shape, folder: Path, arms: list[str]) -> dict[str, dict[str, Any]]:
    """What `ds-toolkit plan` says of each of these arms of ours, from the config alone."""
    _describe_model(shape, folder)
    return {arm: _predict(toolkit_flags(arm, shape.workload(folder), shape.rows())) for arm in arms}


def _predict(flags: dict[str, Any]) -> dict[str, Any]:
    flags["config_name"] = flags.pop("model_name_or_path")
    settings, strategy, _ = defaults.choose_strategy(defaults.complete(Settings.of(flags), True), 1, 0)
    cluster = this_machine(1, use_cpu=False)
    job = answer.job_for(settings, strategy, cluster)
    planner = Planner(job, cluster)
    candidate = tune(planner, strategy, job.settings)
    figures = {name: getattr(candidate, name) for name in ("peak_bytes", "parts", "tokens_per_second")}
    return figures | {"assumptions": planner.assumptions()}
