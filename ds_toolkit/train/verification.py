"""The checks at start-up, on the real model. All ranks run them together, outside training."""

import logging
from collections.abc import Iterable

import numpy as np
from torch import nn

from ds_toolkit.data.rows import Rows
from ds_toolkit.errors import UserError
from ds_toolkit.rl.sampling import SampledTask
from ds_toolkit.train.job import Job

logger = logging.getLogger(__name__)

_NOTABLE_SAVING = 0.1


def verify_task(job: Job, model: nn.Module) -> None:
    """Check the task's loss and fast paths."""
    task = job.task
    verify_fast_paths(job, model)
    # A stage sees only its own blocks.
    task.is_noisy = job.train is not None and any(job.world.gather(task.draws_noise()))
    if task.is_noisy and task.is_deterministic:
        raise UserError(
            f"{task.name} compares outputs, and this model draws random numbers in training that could not be turned "
            "off. Add --disable_dropout, or turn that noise off in its config.json."
        )
    if task.is_noisy and (saving := job.shared_token_share()) >= _NOTABLE_SAVING:
        logger.info(
            f"Computing rows' common prefixes once would save {saving:.0%} of the tokens, but the rows would share "
            "their dropout or other noise. To accept that, add --share_prefixes."
        )


def verify_fast_paths(job: Job, model: nn.Module) -> None:
    """Check a model's fast paths, and that all ranks find the same."""
    job.task.world = job.world
    job.task.verify(model, job.world.device)
    _require_agreement(job)


def verify_lengths(job: Job, splits: Iterable[Rows]) -> None:
    """Check the model on the longest row that may run beside another, and on the fullest micro-batch of several."""
    sizes = [
        (_longest_beside_another(job, each, rows is job.train), job.most_tokens(each, rows is job.train))
        for rows in splits
        for each in (job.task.scored_rows(rows) if rows.column("items").any() else [rows])
    ]
    job.task.verify_lengths(*np.max(sizes, axis=0).tolist())
    _require_agreement(job)


def _longest_beside_another(job: Job, rows: Rows, training: bool) -> int:
    """The longest sequence that is not sure to run alone. Checking a longer one would take more than training on it."""
    task, index = job.task, rows.sequences
    # A pair and a group of completions stay together at any length, and split tokens are checked at every position.
    if task.sequences_per_row > 1 or isinstance(task, SampledTask) or task.sequence_shard:
        return max(rows.longest())
    lengths, budget = index.sizes.max(axis=1), job.token_budget(rows) if training else job.evaluation_budget(rows)
    longest = int(lengths[index.sizes.sum(axis=1) <= budget].max(initial=1))
    # Rows that are made from others, as for KTO's baseline, have no prompts and get no predictions.
    if training or "prompt_size" not in rows.table.column_names:
        return longest
    # Predictions are batched by the lengths of their prompts, of which two must fit.
    if job.prompt_budget is None:
        return int(lengths.max())
    half = job.prompt_budget // 2
    return max(longest, min(half, int(lengths[rows.column("prompt_size")[index.rows] <= half].max(initial=1))))


def _require_agreement(job: Job) -> None:
    verdicts = job.world.gather((job.task.obstacles, job.task.isolation_length))
    if any(verdict != verdicts[0] for verdict in verdicts):
        raise UserError(f"The ranks disagree on how the model can run ({verdicts}). Use devices of one kind.")
