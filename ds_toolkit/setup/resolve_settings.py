"""Fill in the flags that depend on the device, the checkpoint, the model and the rows.

These stages need torch. `config.defaults` lists all stages in their order, and has the stages that need no torch.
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
    """Open the model and find the data sources, unless they are given, and fill in the settings that depend on them.

    Return the settings, the model and the data sources.
    """
    settings = with_precision(settings, world)
    if checkpoint:
        settings = with_pinned_commits(checkpoint, settings)
    if checkpoint and source is None and "global_batch_size" not in settings.given:
        # A `Model`, which brings its own source, has the batch size of each `fit` call.
        # The checkpoint's global batch counts rows. If the run began with --packing, that is already applied.
        settings = replace(settings, global_batch_size=checkpoint.state["run"]["global_batch_size"], packing=False)
    source = source or open_model(settings)
    if checkpoint:
        source = replace(source, resumed=str(checkpoint.path))
    sources = sources or find_sources(settings, source)
    if checkpoint:
        settings = with_checkpoint_defaults(settings, source, checkpoint)
    if settings.do_eval is None:
        settings = replace(settings, do_eval=has_rows(settings, sources, "validation"))
    return with_template_date(settings, source, world), source, sources


def has_rows(settings: Settings, sources: Sources, split: str) -> bool:
    """Return whether a split will have rows: from a data source or, for validation, held out of the training rows."""
    return split in sources or (split == "validation" and bool(settings.do_train and settings.validation_split))


def with_precision(settings: Settings, world: World) -> Settings:
    """Check the precision and kernels against the device, note unused GPUs, and resolve the default of --bf16."""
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
    """Return whether the device only stands for the GPUs that `plan` was told about, which may not exist here."""
    return device.type == "cuda" and device.index is None


def with_template_date(settings: Settings, source: ModelSource, world: World) -> Settings:
    """If the chat template writes today's date, fix one date for all ranks and for the whole run."""
    if settings.template_date or not writes_date(source.tokenizer):
        return settings
    return replace(settings, template_date=world.on_main(lambda: date.today().isoformat()))


def with_packed_batch(settings: Settings, rows: Rows | None, max_length: int) -> Settings:
    """Under --packing, convert the global batch from sequences of `max_length` tokens to rows of average length."""
    if not settings.packing or rows is None:
        return settings
    assert settings.global_batch_size
    passes = np.concatenate([np.full(len(part), part.passes) for part in rows.each_source])
    tokens = settings.global_batch_size * max_length
    count = round(tokens / np.average(rows.column("source_size"), weights=passes))
    notify(f"--packing makes a step {count:,} rows, which have about {tokens:,} tokens.")
    given = settings.given | {"max_length"}
    return replace(settings, packing=False, global_batch_size=count, max_length=max_length, given=given)
