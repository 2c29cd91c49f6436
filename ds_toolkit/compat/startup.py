"""Getting the libraries to start quietly, and to agree on the ranks."""

import logging
import os
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from ds_toolkit.compat.torch.gloo_interface import choose_gloo_interface
from ds_toolkit.errors import UserError, first_line

logger = logging.getLogger(__name__)


def init_process_group(
    backend: str, bound_gpu: torch.device | None, timeout: timedelta, spans_machines: bool = False
) -> None:
    """Form the group before any library guesses: accelerate counts no CPU ranks and would train them apart."""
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
    options: dict[str, Any] = {"store": store, "rank": rank, "world_size": size, "timeout": timeout}
    # DeepSpeed's own groups name no timeout, and NCCL's default would end a wait that --ddp_timeout allows.
    vars(dist.distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
    dist.init_process_group(backend, device_id=bound_gpu, **options)


def connect_on(gpu: torch.device) -> None:
    """Tell an NCCL group that is bound to no GPU which one is the rank's own."""
    dist.barrier(device_ids=[gpu.index])


def host_group() -> Any:
    """A gloo group of all ranks, made once for each default group."""
    return _gloo_beside(dist.group.WORLD)


@cache
def _gloo_beside(_default: Any) -> Any:
    try:
        return dist.new_group(backend="gloo")
    except RuntimeError as error:
        raise UserError(
            f"The ranks cannot reach each other over gloo ({first_line(error)}). Set GLOO_SOCKET_IFNAME to the "
            "network interface between the machines."
        ) from error


def init_lone_group(device: torch.device) -> None:
    """Form a group of one, for a process that started without a group and turns out to need DeepSpeed."""
    if not dist.is_initialized():
        os.environ |= {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": str(device.index or 0), "LOCAL_SIZE": "1"}
        # Under torchrun these name its store.
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", "0")
        backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        init_process_group(backend, gpu, dist.constants.default_pg_timeout)


def _new_generation(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """A name that this launch's ranks share. torchrun's store outlives a restart, with the dead ranks' addresses in it.

    Its count of restarts would not do, since that differs between machines.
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
            # A greeting may be a dead rank's, until the new one replaces it.
            store.set(f"ds_toolkit/answer/{store.get(f'ds_toolkit/hello/{other}').decode()}", name)
            time.sleep(0.002)
    return name


def collectives_started() -> int:
    """The count of collectives that this rank has started, in all its groups."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    return sum(group._get_sequence_number_for_group() for group in groups)


def drop_accelerate_settings() -> None:
    """Unset the variables in which `accelerate launch` passes its config, since they would outvote the flags."""
    names = ("MIXED_PRECISION", "USE_DEEPSPEED", "USE_FSDP", "USE_MEGATRON_LM", "GRADIENT_ACCUMULATION_STEPS")
    values = {name.lower(): os.environ.pop(f"ACCELERATE_{name}", "no") for name in names}
    if dropped := [f"{name}={value}" for name, value in values.items() if value.lower() not in ("no", "false", "1")]:
        logger.info(f"Ignoring accelerate's {', '.join(dropped)}: the flags decide these.")


def init_deepspeed() -> None:
    """Attach DeepSpeed to the group. ZeRO-3 needs this before `from_pretrained`."""
    import deepspeed
    from deepspeed.comm import custom_collective

    # On CPUs DeepSpeed would compile this for a minute and leave its buffers in /dev/shm. Only inference uses it.
    # Reading the table probes every op, which on GPUs is slow and loud.
    if deepspeed.get_accelerator().device_name() == "cpu":
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # Its twin on GPUs, which a tensor-parallel pair would compile unasked, and silently do without if that fails.
    custom_collective._state["failed"] = True
    deepspeed.init_distributed(dist.get_backend(), verbose=False)


def group_store() -> dist.Store:
    """The group's key-value store, which torch offers no public way to."""
    return dist.PrefixStore("ds_toolkit", dist.distributed_c10d._get_default_store())


@contextmanager
def without_load_report() -> Iterator[None]:
    """Hide transformers' table of the weights that it did not find or use, for which it has no switch."""

    def is_other(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in str(record.msg)

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


def quiet_libraries(is_main: bool) -> None:
    """Keep the first rank's warnings, and drop progress bars and the remarks that libraries make to each other."""
    import datasets
    import transformers

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", category=FutureWarning)
    warnings.filterwarnings("ignore", message="fan_in_fan_out is set to")
    # accelerate, on a lone CPU rank in a group, which takes every core anyway.
    warnings.filterwarnings("ignore", message="OMP_NUM_THREADS/MKL_NUM_THREADS unset")
    # A notice says what becomes of tied weights, and `export` keeps the result.
    warnings.filterwarnings("ignore", message="Model has `tie_word_embeddings=True` and a tied layer")
    # peft, on an adapter's layers in blocks that belong to other stages.
    warnings.filterwarnings("ignore", message=".*copying from a non-meta parameter")
    # GPT-2's class name matches no loss, and the default that transformers announces is the right one.
    logging.getLogger("transformers.modeling_utils").addFilter(lambda record: "`loss_type=None`" not in str(record.msg))
    # rouge-score announces its tokenizer through absl, which would turn on logging for everyone.
    logging.getLogger("absl").setLevel(logging.WARNING)
    # It prints a traceback for an operator that a plan cannot trace, which then says so itself.
    logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)
    # It warns of each backend that is not installed, such as the one for Ascend's NPUs.
    logging.getLogger("liger_kernel.backends.registry").setLevel(logging.ERROR)
    # Imported on a CPU with AVX512-BF16, it asks the Hub for a kernel that only its own layers call.
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit" not in str(record.msg))
    # A CUDA build of torch says this on every CPU rank that loads an op.
    logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: "No CUDA runtime" not in str(record.msg))
    # Saving a model imports DeepSpeed, even in `export`, which needs no GPU.
    logging.getLogger("DeepSpeed").addFilter(lambda record: "Setting accelerator to CPU" not in str(record.msg))
    if not torch.cuda.is_available():
        # It recommends packages whose kernels need a GPU.
        logging.getLogger("transformers.integrations.hub_kernels").addFilter(
            lambda record: "falling back to its reference" not in str(record.msg)
        )
    if not is_main:
        transformers.logging.set_verbosity_error()
        warnings.simplefilter("ignore")
