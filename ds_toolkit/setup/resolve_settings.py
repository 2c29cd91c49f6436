"""Fill in the unset flags whose defaults depend on the device, the checkpoint, the model or the rows.

These defaults need torch. `config.defaults` fills in all other defaults, and lists the order of both modules' steps.
"""

from dataclasses import replace
from datetime import date

import numpy as np
import torch

from ds_toolkit.checkpoints.data_record import with_checkpoint_defaults
from ds_toolkit.checkpoints.identity import with_pinned_commits
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.rows import Rows
from ds_toolkit.distributed.world import World
from ds_toolkit.models.source import ModelSource, open_model
from ds_toolkit.setup.rows import Sources, find_sources
from ds_toolkit.tokenize.chat_template import writes_date
from ds_toolkit.train.engine.kernels import require_kernels
from ds_toolkit.utils import hardware
from ds_toolkit.utils.notices import notify


def resolve_inputs(
    settings: Settings, world: World, source: ModelSource | None, sources: Sources | None, checkpoint: Checkpoint | None
) -> tuple[Settings, ModelSource, Sources]:
    """Read the model's config, find the data files, and fill in the flags whose defaults depend on them.

    If `source` (the model) or `sources` (the data) is given, it is used instead of what the flags name. Return the
    settings, the model and the data sources.
    """
    settings = with_precision(settings, world)
    if checkpoint:
        settings = with_pinned_commits(checkpoint, settings)
    # Only a `Model` passes a `source`. It takes the batch size from each `fit` call, and not from the checkpoint.
    if checkpoint and source is None and "global_batch_size" not in settings.given:
        # Turn --packing off, because the checkpoint's global batch has already been converted to a number of rows.
        settings = replace(settings, global_batch_size=checkpoint.state["run"]["global_batch_size"], packing=False)
    source = source or open_model(settings)
    sources = sources or find_sources(settings, source)
    if checkpoint:
        source = replace(source, resumed=str(checkpoint.local_description))
        settings = with_checkpoint_defaults(settings, source, checkpoint)
    if settings.do_eval is None:
        settings = replace(settings, do_eval=has_rows(settings, sources, "validation"))
    return with_template_date(settings, source, world), source, sources


def has_rows(settings: Settings, sources: Sources, split: str) -> bool:
    """Return whether a split will have rows, either from its own data source or through --validation_split."""
    return split in sources or (split == "validation" and bool(settings.do_train and settings.validation_split))


def with_precision(settings: Settings, world: World) -> Settings:
    """Return the settings with a default for --bf16: on if all ranks support bf16 natively and --fp16 is off.

    This also refuses a precision or a kernel that the device cannot run, and tells the user if the run leaves GPUs
    unused.
    """
    if not is_planned_device(world.device):
        hardware.require_precision(settings.precision, world.device)
        require_kernels(settings, world.device)
        names_gpus = settings.devices or settings.strategy == "mp" or settings.device_map
        if world.size == 1 and world.device.type == "cuda" and torch.cuda.device_count() > 1 and not names_gpus:
            notify(f"Using 1 of {torch.cuda.device_count()} GPUs. Add --devices {torch.cuda.device_count()} for all.")
    if settings.bf16 is None:
        return settings.with_precision(all(world.gather(hardware.has_fast_bf16(world.device))))
    return settings


def is_planned_device(device: torch.device) -> bool:
    """Return whether `device` is only a placeholder for a GPU.

    `ds-toolkit plan` uses such a placeholder, because it can plan for GPUs that this machine does not have.
    """
    return device.type == "cuda" and device.index is None


def with_template_date(settings: Settings, source: ModelSource, world: World) -> Settings:
    """If the chat template inserts today's date, set --template_date, so that all ranks and steps use one date."""
    if settings.template_date or not writes_date(source.tokenizer):
        return settings
    return replace(settings, template_date=world.on_main(lambda: date.today().isoformat()))


def with_packed_batch(settings: Settings, rows: Rows | None, max_length: int) -> Settings:
    """Under --packing, convert the global batch size from a number of packed sequences to a number of rows.

    For example, take a batch of 8 sequences with a `max_length` of 1,000 tokens. If rows have 100 tokens on average,
    the new batch size is 80 rows.
    """
    if not settings.packing or rows is None:
        return settings
    assert settings.global_batch_size
    passes = np.concatenate([np.full(len(part), part.passes) for part in rows.each_source])
    tokens = settings.global_batch_size * max_length
    count = round(tokens / np.average(rows.column("source_size"), weights=passes))
    notify(f"--packing makes a step {count:,} rows, which have about {tokens:,} tokens.")
    given = settings.given | {"max_length"}
    return replace(settings, packing=False, global_batch_size=count, max_length=max_length, given=given)
