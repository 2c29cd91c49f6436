"""The kernels that training passes run with: the model's own, compiled blocks, or Liger's."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ds_toolkit.config.settings import Settings
from ds_toolkit.engines.job import Job
from ds_toolkit.models.blocks import blocks_of
from ds_toolkit.models.build import base_model
from ds_toolkit.models.compiled import CompiledBlocks, require_compiler
from ds_toolkit.models.liger import LigerKernels, liger_obstacle, require_liger
from ds_toolkit.tasks.base import Obstacles
from ds_toolkit.tasks.text import TextTask

logger = logging.getLogger(__name__)

NO_BLOCKS = "the model is not made of transformers' blocks"
_PROBED_TOKENS = 12


def without_cudnn_attention() -> AbstractContextManager[Any]:
    """Keep SDPA from using cuDNN.

    cuDNN, SDPA's first choice from Hopper on, builds a plan for each shape, and here shapes hardly ever repeat.
    """
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def require_kernels(settings: Settings, device: torch.device) -> None:
    """Refuse the flags that this machine cannot honour, before any weights load."""
    if settings.torch_compile and settings.do_train:
        require_compiler(device)
    if settings.use_liger_kernel and settings.do_train:
        require_liger(device)


class Kernels:
    """What --torch_compile and --use_liger_kernel change in a model. `choose` settles it, and `applied` turns it on."""

    def __init__(self) -> None:
        self.obstacles: Obstacles = {
            "torch_compile": "--torch_compile was not given",
            "liger_kernels": "--use_liger_kernel was not given",
        }
        self._chosen: CompiledBlocks | LigerKernels | None = None

    def choose(self, job: Job, model: nn.Module) -> None:
        """Set up the kernels that the flags ask for. All ranks call this, once the task has verified the model."""
        if job.settings.torch_compile:
            blocks = blocks_of(model)
            self._chosen = CompiledBlocks(blocks, job.world.device) if blocks else None
            self.obstacles["torch_compile"] = None if blocks else NO_BLOCKS
            if not blocks:
                logger.info(f"Nothing is compiled: {NO_BLOCKS}.")
        elif job.settings.use_liger_kernel:
            self.obstacles["liger_kernels"] = obstacle = self._try_liger(job, model)
            if obstacle:
                logger.info(f"Training without Liger's kernels: {obstacle}.")

    def applied(self) -> AbstractContextManager[None]:
        return self._chosen.applied() if self._chosen else nullcontext()

    def _try_liger(self, job: Job, model: nn.Module) -> str | None:
        task = job.task
        if not (isinstance(task, TextTask) and blocks_of(model)):
            return NO_BLOCKS
        if obstacle := liger_obstacle(base_model(model)):
            return obstacle
        kernels, expected = LigerKernels(base_model(model)), task.probe_states([_PROBED_TOKENS]).float()
        with kernels.applied():
            found = task.probe_states([_PROBED_TOKENS]).float()
        is_close = (found - expected).norm() <= task.tolerance(5e-2) * expected.norm()
        if not all(job.world.gather(bool(is_close))):
            return "with them the model computes something else"
        self._chosen = kernels
        return None
