"""A teacher or a reference model. It only runs forward, and is spread over the devices like the trained model."""

import copy
import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils.memory import clear_device_cache

from ds_toolkit.compat.deepspeed.block_gather import gathering_by_block
from ds_toolkit.compat.deepspeed.zero3 import outside_training, own_part
from ds_toolkit.models.inspect.blocks import blocks_of
from ds_toolkit.models.load.build import DTYPES
from ds_toolkit.parallel.dispatch import place
from ds_toolkit.parallel.relay import relay
from ds_toolkit.parallel.stage import Stage
from ds_toolkit.train import verification
from ds_toolkit.train.engine.kernels import Kernels, without_cudnn_attention
from ds_toolkit.train.job import Job


class SecondModel:
    """Places a loaded model, checks it, and gives its job the context in which it runs."""

    def __init__(self, job: Job, model: Any) -> None:
        self.job, self.model, self.engine, self.stage = job, model.requires_grad_(False).eval(), None, None
        strategy, device = job.strategy, job.world.device
        if strategy.shards_parameters:
            self.engine = _sharding_engine(job, model)
        elif job.placement and strategy.is_in_process:
            place(model, job.placement, job.devices)
        elif job.placement:
            self.stage = Stage(model, job.placement, job.dims.stage, device).to(device)
            # Every rank takes part in making every group.
            dims = job.dims
            groups = [[dims.rank_at(stage, replica) for stage in range(dims.pipeline)] for replica in range(dims.data)]
            self.group = [*map(dist.new_group, groups)][dims.replica]
        else:
            model.to(device)
        job.loaded.running, self.kernels = self.running, Kernels()
        with self.running():
            verification.verify_fast_paths(job, model)
            self.kernels.choose(job, model)

    @contextmanager
    def running(self) -> Iterator[None]:
        job = self.job
        with ExitStack() as context, torch.no_grad(), without_cudnn_attention(), self.kernels.tiled():
            if self.engine is not None:
                context.enter_context(outside_training(self.engine))
            if self.stage is not None:
                context.enter_context(relay(self.stage, job.dims.pipeline_group, self.group, job.world.device))
            if job.settings.precision != "fp32" and not job.strategy.uses_deepspeed:
                context.enter_context(torch.autocast(job.world.device.type, DTYPES[job.settings.precision]))
            yield

    def release(self) -> None:
        """Free the weights. Dropping the model would not free them, since hooks and engines still refer to it."""
        for parameter in self.model.parameters():
            for tensor in (parameter, own_part(parameter)):
                tensor.data = tensor.data.new_empty(0)
        self.job.loaded.module, self.job.loaded.running = None, nullcontext
        del self.model, self.engine, self.stage, self.kernels
        gc.collect()
        clear_device_cache()


def _sharding_engine(job: Job, model: Any) -> Any:
    import deepspeed

    assert job.ds_config
    config = copy.deepcopy(job.ds_config)
    config["zero_optimization"].pop("offload_optimizer", None)
    with gathering_by_block(blocks_of(model)):
        return deepspeed.initialize(model=model, config=config)[0].eval()
