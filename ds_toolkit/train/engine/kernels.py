"""Choose and apply the optional kernels of training, such as compiled blocks and lean LoRA layers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ds_toolkit.checks.comparison import Probe
from ds_toolkit.compat.transformers.attention import attention_implementation
from ds_toolkit.config.settings import Settings
from ds_toolkit.models.inspect.blocks import blocks_of
from ds_toolkit.models.load.build import base_model
from ds_toolkit.ops.compiled import CompiledBlocks, require_compiler
from ds_toolkit.ops.lean_lora import lean_layers, lean_lora
from ds_toolkit.ops.liger import LigerKernels, liger_disabled_reason, require_liger
from ds_toolkit.ops.selective_checkpointing import checkpointing_selectively, keeps_results_intact, selective_blocks
from ds_toolkit.ops.tiled_mlp import UntileableError, mlps_of, tiled_mlps
from ds_toolkit.train.job import Job
from ds_toolkit.train.verification import probe_runner
from ds_toolkit.utils.notices import notify

NO_BLOCKS = "the model is not made of transformers' blocks"
_NO_PLAIN_ADAPTER = "no adapter is plain LoRA on a whole, frozen linear layer"
_PROBED_TOKENS = 12


def without_cudnn_attention() -> AbstractContextManager[Any]:
    """Return a context in which `scaled_dot_product_attention` does not use cuDNN.

    PyTorch prefers cuDNN on Hopper and later GPUs. But cuDNN is slow here, because it builds a new plan for each input
    shape, and the shapes of micro-batches rarely repeat.
    """
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def require_kernels(settings: Settings, device: torch.device) -> None:
    """Raise a `UserError` if --torch_compile or --use_liger_kernel is given and cannot work on this machine.

    Call this before any weights load.
    """
    if settings.torch_compile and settings.do_train:
        require_compiler(device)
    if settings.use_liger_kernel and settings.do_train:
        require_liger(device)


class Kernels:
    """Applies lean LoRA layers, --selective_checkpointing, --torch_compile, --use_liger_kernel and --tiled_mlp.

    First call `choose`, which tests which of these options the model supports. Then run training passes inside `with
    applied()`. Run passes without gradients inside `with tiled()`, which applies only --tiled_mlp.
    """

    def __init__(self) -> None:
        self.disabled_reasons: dict[str, str | None] = {
            "torch_compile": "it was not asked for, and no plan shows that it pays",
            "liger_kernels": "--use_liger_kernel was not given",
            "tiled_mlp": "--tiled_mlp was not given",
            "selective_checkpointing": "it was not asked for, and no plan needs it",
            "lean_lora": "no LoRA adapter is trained",
        }
        self._chosen: CompiledBlocks | LigerKernels | None = None
        self._mlps: list[nn.Module] = []
        self._selective_blocks: list[nn.Module] = []
        self._lean_layers: list[nn.Module] = []

    def choose(self, job: Job, model: nn.Module) -> None:
        """Set up the kernels that the flags ask for, if the model supports them.

        All ranks call this together, after the model has passed the start-up checks.
        """
        if job.settings.tiled_mlp:
            self._record("tiled_mlp", self._try_tiles(job, model), "The MLPs take all tokens at once")
        if job.train is None or job.settings.do_train is False:
            return
        if job.has_adapter:
            self._lean_layers = lean_layers(model)
            self.disabled_reasons["lean_lora"] = None if self._lean_layers else _NO_PLAIN_ADAPTER
        is_selective = bool(job.settings.selective_checkpointing)
        if is_selective:
            self._record("selective_checkpointing", self._try_selective(job, model), "No selective checkpointing")
        if job.settings.torch_compile:
            blocks = blocks_of(model)
            self._chosen = (
                CompiledBlocks(blocks, job.world.device, is_selective, job.has_plain_decoder) if blocks else None
            )
            self._record("torch_compile", None if blocks else NO_BLOCKS, "Nothing is compiled")
        elif job.settings.use_liger_kernel:
            self._record("liger_kernels", self._try_liger(job, model), "Training without Liger's kernels")

    def _record(self, name: str, disabled_reason: str | None, notice: str) -> None:
        """Record whether the kernel `name` is on. It is on if `disabled_reason` is None.

        If it is off, the user is shown `notice` (such as "Nothing is compiled"), followed by the reason.
        """
        self.disabled_reasons[name] = disabled_reason
        if disabled_reason:
            notify(f"{notice}: {disabled_reason}.")

    @property
    def compiled(self) -> Callable[[], AbstractContextManager[None]] | None:
        """The context in which the blocks are compiled, for the sampler. It is None without --torch_compile."""
        return self._chosen.applied if isinstance(self._chosen, CompiledBlocks) else None

    def tiled(self) -> AbstractContextManager[None]:
        return tiled_mlps(self._mlps)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with (
            lean_lora(self._lean_layers),
            self._chosen.applied() if self._chosen else nullcontext(),
            self.tiled(),
            checkpointing_selectively(self._selective_blocks),
        ):
            yield

    def _try_selective(self, job: Job, model: nn.Module) -> str | None:
        """Enable selective checkpointing, or return the reason why the model cannot use it."""
        if not (job.task.has_tokens and blocks_of(model)):
            return NO_BLOCKS
        if job.settings.recomputed_every == 1:
            return "activation checkpointing recomputes every block in full"
        if job.settings.torch_compile:
            # The compiler chooses what a block saves.
            return None
        if not base_model(model).supports_gradient_checkpointing:
            return "the model does not support activation checkpointing"
        if "flex" in attention_implementation(base_model(model)):
            return "flex attention is compiled, so its result cannot be kept"
        blocks = selective_blocks(model)
        run_model = partial(probe_runner(job).states, [_PROBED_TOKENS])
        if not all(job.world.gather(keeps_results_intact(blocks, run_model))):
            return "a kernel overwrites the result of a matrix product"
        self._selective_blocks = blocks
        return None

    def _try_tiles(self, job: Job, model: nn.Module) -> str | None:
        """Enable tiled MLPs, or return the reason why the model cannot use them."""
        if not (job.task.has_tokens and (mlps := mlps_of(model))):
            return "no block has its MLP as a module"
        try:
            if not _changes_nothing(job, lambda: tiled_mlps(mlps)):
                return "in slices the model computes something else"
        except UntileableError:
            return "they take or return more than the tokens' states"
        self._mlps = mlps
        return None

    def _try_liger(self, job: Job, model: nn.Module) -> str | None:
        """Enable Liger's kernels, or return the reason why the model cannot use them."""
        if not (job.task.has_tokens and blocks_of(model)):
            return NO_BLOCKS
        if reason := liger_disabled_reason(base_model(model)):
            return reason
        kernels = LigerKernels(base_model(model))
        if not _changes_nothing(job, kernels.applied):
            return "with them the model computes something else"
        self._chosen = kernels
        return None


def _changes_nothing(job: Job, change: Callable[[], AbstractContextManager[None]]) -> bool:
    """Return whether the model's last hidden states are the same inside and outside the context `change()`.

    The result is true only if they are the same on all ranks.
    """
    runner = probe_runner(job)
    states = partial(runner.states, [_PROBED_TOKENS])

    def changed_states() -> Tensor:
        with change():
            return states()

    return all(job.world.gather(runner.comparison.agree(Probe(changed_states), Probe(states))))
