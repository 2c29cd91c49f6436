"""`ds-toolkit config --check`: check a DeepSpeed file as a run on this machine would, without loading a model."""

import tempfile

import torch
from transformers import TrainingArguments

from ds_toolkit.compat.deepspeed.native_ops import require_build_tools
from ds_toolkit.compat.startup import init_lone_group, quiet_libraries
from ds_toolkit.config.deepspeed import user_file
from ds_toolkit.config.deepspeed.generate import Config
from ds_toolkit.config.deepspeed.resolve import nvme_parent, resolve
from ds_toolkit.config.parallelism import with_split
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.setup.arguments import check_deepspeed_config, file_scheduler, needed_ops
from ds_toolkit.utils import hardware


def check_file(path: str, config: Config) -> Strategy:
    """Refuse a DeepSpeed file that a run would refuse, and otherwise return its strategy."""
    quiet_libraries(is_main=True)
    settings = user_file.merge_into(Settings(deepspeed=path, do_train=True), config, path)
    strategy = with_split(user_file.strategy_of(config, path), settings)
    device = next(iter(hardware.visible_gpus()), hardware.CPU)
    hardware.require_precision(settings.precision, device)
    if strategy.uses_nvme:
        nvme_parent(config, settings)
    for op in needed_ops(strategy, settings):
        require_build_tools(op)
    with tempfile.TemporaryDirectory() as folder:
        if block := config.get("scheduler"):
            file_scheduler(block, TrainingArguments(folder, use_cpu=True), path)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        init_lone_group(device)
        check_deepspeed_config(resolve(config, settings, strategy, None, folder), path)
    return strategy
