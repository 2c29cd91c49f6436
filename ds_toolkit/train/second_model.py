"""Run a teacher or a reference model: forward passes only, spread over the devices like the trained model."""

import copy
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils.memory import clear_device_cache

from ds_toolkit.compat.deepspeed.block_gather import gathering_by_block
from ds_toolkit.compat.deepspeed.zero3 import own_part
from ds_toolkit.models.inspect.blocks import blocks_of
from ds_toolkit.models.load.build import DTYPES
from ds_toolkit.parallel.dispatch import place
from ds_toolkit.parallel.stage import Stage
from ds_toolkit.train import verification
from ds_toolkit.train.engine.rank_model import RankModel
from ds_toolkit.train.job import Job


class SecondModel(RankModel):
    """A frozen teacher or reference model on one rank.

    The constructor puts the model on its devices and runs the start-up checks. Call the model only inside a `with
    inferring()` block.
    """

    def __init__(self, job: Job, model: Any) -> None:
        model.requires_grad_(False).eval()
        super().__init__(job, network=model, module=model)
        strategy, device = job.strategy, job.world.device
        if strategy.shards_parameters:
            self.engine = _shard(job, model)
        elif job.placement and strategy.is_in_process:
            place(model, job.placement, job.devices)
        elif job.placement:
            self.stage = Stage(model, job.placement, job.dims.stage, device).to(device)
            # Every rank takes part in making every group.
            dims = job.dims
            groups = [[dims.rank_at(stage, replica) for stage in range(dims.pipeline)] for replica in range(dims.data)]
            self.stage_group = [*map(dist.new_group, groups)][dims.replica]
        else:
            model.to(device)
        if job.settings.precision != "fp32" and not strategy.uses_deepspeed:
            self.autocast = partial(torch.autocast, device.type, DTYPES[job.settings.precision])
        job.loaded.running = self.inferring
        with self.inferring():
            verification.verify_fast_paths(job, model)
            self.kernels.choose(job, model)

    def release(self) -> None:
        """Free the model's weights. Deleting the model is not enough, because hooks and engines still refer to it."""
        for parameter in self.network.parameters():
            for tensor in (parameter, own_part(parameter)):
                tensor.data = tensor.data.new_empty(0)
        self.job.loaded.module, self.job.loaded.running = None, nullcontext
        del self.network, self.module, self.stage, self.kernels, self.engine
        clear_device_cache(garbage_collection=True)


def _shard(job: Job, model: Any) -> Any:
    """Shard the model with ZeRO-3, for forward passes only, and return DeepSpeed's engine."""
    import deepspeed

    assert job.ds_config
    config = copy.deepcopy(job.ds_config)
    config["zero_optimization"].pop("offload_optimizer", None)
    with gathering_by_block(blocks_of(model)):
        engine = deepspeed.initialize(model=model, config=config)[0]
    engine.eval()
    return engine
