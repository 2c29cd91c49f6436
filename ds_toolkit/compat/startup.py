"""Form the process group before other libraries try to, and silence their start-up messages."""

import logging
import os
import time
import uuid
import warnings
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from ds_toolkit.compat.patching import patch_for_good, patched
from ds_toolkit.compat.torch.gloo_interface import choose_gloo_interface
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.utils.notices import notify

_BACKGROUND = "background"
# Regular expressions for the starts of warnings that a user cannot act on.
_HIDDEN_WARNINGS = (
    "fan_in_fan_out is set to",
    # accelerate warns of this in a group of one CPU rank, although that rank uses every core anyway.
    "OMP_NUM_THREADS/MKL_NUM_THREADS unset",
    # peft warns of adapters on tied weights. ds_toolkit has its own notice for them, and `export` keeps the result.
    "Model has `tie_word_embeddings=True` and a tied layer",
    # peft causes this warning when it loads adapter layers of blocks that belong to other pipeline stages.
    ".*copying from a non-meta parameter",
)


def init_process_group(
    backend: str, bound_gpu: torch.device | None, timeout: timedelta, spans_machines: bool = False
) -> None:
    """Form the default process group, unless it exists.

    Call this before accelerate initialises. Otherwise accelerate would treat CPU ranks as separate jobs, and each would
    train its own copy of the model without synchronising.
    """
    if dist.is_initialized():
        return
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    except dist.DistNetworkError as error:
        if "EADDRINUSE" not in str(error):
            raise
        raise UserError(
            f"The ranks meet on port {os.environ['MASTER_PORT']}, which another program is using, perhaps another "
            "run. Give a free one with the launcher's --master_port, or in MASTER_PORT."
        ) from error
    store.set_timeout(timeout)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        store = dist.PrefixStore(_new_generation(store, rank, size, timeout), store)
    if spans_machines:
        choose_gloo_interface(store, rank, size)
    # DeepSpeed creates its groups without a timeout, and NCCL's default may be shorter than --ddp_timeout.
    patch_for_good(dist.distributed_c10d, "default_pg_timeout", timeout)
    patch_for_good(dist.distributed_c10d, "default_pg_nccl_timeout", timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=bound_gpu)


def connect_on(gpu: torch.device) -> None:
    """Tell NCCL which GPU this rank uses, for a process group that was formed without a `device_id`."""
    dist.barrier(device_ids=[gpu.index])


def host_group() -> Any:
    """Return a gloo group of all ranks, for collectives on CPU tensors. It is created once per default group."""
    return _gloo_group_for(dist.group.WORLD, "host")


def background_group() -> Any:
    """Return a second gloo group of all ranks, for a thread whose collectives run beside those of the main thread."""
    return _gloo_group_for(dist.group.WORLD, _BACKGROUND)


@cache
def _gloo_group_for(_default_group: Any, purpose: str) -> Any:
    try:
        return dist.new_group(backend="gloo", group_desc=purpose)
    except RuntimeError as error:
        raise UserError(
            f"The ranks cannot reach each other over gloo ({first_line(error)}). Set GLOO_SOCKET_IFNAME to the "
            "network interface between the machines."
        ) from error


def init_lone_group(device: torch.device) -> None:
    """Form a process group of one rank, for a process that started without a launcher and needs DeepSpeed."""
    if not dist.is_initialized():
        os.environ |= {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": str(device.index or 0), "LOCAL_SIZE": "1"}
        # Keep any existing values, because under torchrun these two variables already point to torchrun's store.
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", "0")
        backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        init_process_group(backend, gpu, dist.constants.default_pg_timeout)


def _new_generation(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """Return a random prefix for keys in torchrun's key-value store. All ranks of one launch get the same prefix.

    The prefix is needed because the store survives a restart, and still has the addresses of the dead ranks. torchrun's
    restart count cannot be the prefix, because the count differs between machines.
    """
    name = uuid.uuid4().hex
    if rank > 0:
        store.set(f"ds_toolkit/hello/{rank}", name)
        generation = store.get(f"ds_toolkit/answer/{name}").decode()
        store.set(f"ds_toolkit/{generation}/{rank}", "")
        return generation
    deadline = time.monotonic() + timeout.total_seconds()
    for other in range(1, size):
        while not store.check([f"ds_toolkit/{name}/{other}"]) and time.monotonic() < deadline:
            # The "hello" key may be left from a dead rank, so keep answering until the new rank confirms.
            store.set(f"ds_toolkit/answer/{store.get(f'ds_toolkit/hello/{other}').decode()}", name)
            time.sleep(0.002)
    return name


def collectives_started() -> int:
    """Return how many collectives this rank has started, over all its process groups but the background's."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    return sum(group._get_sequence_number_for_group() for group in groups if group.group_desc != _BACKGROUND)


def drop_accelerate_settings() -> None:
    """Unset the environment variables that `accelerate launch` sets, because they would override the flags."""
    names = ("MIXED_PRECISION", "USE_DEEPSPEED", "USE_FSDP", "USE_MEGATRON_LM", "GRADIENT_ACCUMULATION_STEPS")
    values = {name.lower(): os.environ.pop(f"ACCELERATE_{name}", "no") for name in names}
    if dropped := [f"{name}={value}" for name, value in values.items() if value.lower() not in ("no", "false", "1")]:
        notify(f"Ignoring accelerate's {', '.join(dropped)}: the flags decide these.")


def init_deepspeed() -> None:
    """Attach DeepSpeed to the existing process group. Under ZeRO-3, call this before `from_pretrained`."""
    import deepspeed
    from deepspeed.comm import custom_collective

    # On CPUs, DeepSpeed would spend a minute compiling its shared-memory op, and leave the op's buffers in /dev/shm.
    # Only inference uses the op. Even asking whether the op is compatible probes every op, which takes two seconds.
    patch_for_good(import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None)
    # Also turn off the GPU counterpart of the shared-memory op. Otherwise two tensor-parallel ranks would compile it
    # without being asked, and hide a failure to compile.
    custom_collective._state["failed"] = True
    # Every ZeRO optimizer imports Muon, which is not used. Marking its functions for compilation takes two seconds.
    patch_for_good(import_module("deepspeed.runtime.compiler"), "compile", lambda: lambda function: function)
    deepspeed.init_distributed(dist.get_backend(), verbose=False)


def group_store() -> dist.Store:
    """Return the default process group's key-value store. torch has no public accessor for it."""
    return dist.PrefixStore("ds_toolkit", dist.distributed_c10d._get_default_store())


def without_load_report() -> AbstractContextManager[None]:
    """Hide transformers' table of missing and unused weights. transformers has no option for that."""

    def is_not_load_report(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in str(record.msg)

    logger = logging.getLogger("transformers.modeling_utils")
    return patched(logger, "filters", [*logger.filters, is_not_load_report])


def quiet_libraries(is_main: bool) -> None:
    """Hide the libraries' progress bars, and their warnings that a user cannot act on.

    The remaining warnings are shown on rank 0 only.
    """
    import datasets
    import transformers

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", category=FutureWarning)
    for message in _HIDDEN_WARNINGS:
        warnings.filterwarnings("ignore", message=message)
    # transformers cannot infer a loss from GPT-2's class name, and warns that it takes the default, which is right.
    logging.getLogger("transformers.modeling_utils").addFilter(lambda record: "`loss_type=None`" not in str(record.msg))
    # rouge-score logs its choice of tokenizer through absl, which would then turn on logging for every library.
    logging.getLogger("absl").setLevel(logging.WARNING)
    # torch logs a traceback for an operator that fails on fake tensors. The planner reports such a failure itself.
    logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)
    # Liger warns of each backend that is not installed, such as the backend for Ascend NPUs.
    logging.getLogger("liger_kernel.backends.registry").setLevel(logging.ERROR)
    # On a CPU with AVX512-BF16, importing bitsandbytes asks the Hub for a kernel that ds_toolkit never calls.
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit" not in str(record.msg))
    # A CUDA build of torch logs this on every CPU rank that loads a DeepSpeed op.
    logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: "No CUDA runtime" not in str(record.msg))
    # DeepSpeed logs this when it is imported without a GPU. Saving a model imports DeepSpeed, even in `export`.
    logging.getLogger("DeepSpeed").addFilter(lambda record: "Setting accelerator to CPU" not in str(record.msg))
    if not torch.cuda.is_available():
        # transformers recommends packages whose kernels need a GPU.
        logging.getLogger("transformers.integrations.hub_kernels").addFilter(
            lambda record: "falling back to its reference" not in str(record.msg)
        )
    if not is_main:
        transformers.logging.set_verbosity_error()
        warnings.simplefilter("ignore")
