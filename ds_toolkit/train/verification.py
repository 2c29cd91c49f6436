"""Test a job's model before training, and record which optimisations, such as packing, leave its results unchanged.

All ranks call these functions together.
"""

from collections.abc import Iterable

import numpy as np
from torch import nn

from ds_toolkit.checks.comparison import Comparison
from ds_toolkit.checks.runner import ProbeRunner
from ds_toolkit.checks.startup import check_lengths, check_model, check_training, shared_with_teacher
from ds_toolkit.data.rows import Rows
from ds_toolkit.errors import UserError
from ds_toolkit.tasks.parts.fast_paths import FastPaths
from ds_toolkit.train.job import Job
from ds_toolkit.train.remembered_checks import remembered
from ds_toolkit.utils.notices import notify

# If shared prefixes would save at least this fraction of the tokens, the user is told.
_NOTABLE_SAVING = 0.1


def probe_runner(job: Job) -> ProbeRunner:
    return ProbeRunner(job.task, job.loaded, Comparison(job.task.settings, job.world))


def verify_task(job: Job, model: nn.Module) -> None:
    """Run the start-up checks on the model to train, and record whether it has dropout or other random noise.

    Raise a `UserError` if the model has noise and the task needs deterministic outputs.
    """
    verify_fast_paths(job, model)
    if job.train is None:
        return
    _keep(job, remembered(job, probe_runner(job), check_training, job.prefix_cache_disabled_reason))
    if not job.loaded.paths.is_noisy:
        return
    if (saving := job.shared_token_share()) >= _NOTABLE_SAVING:
        notify(
            f"Computing rows' common prefixes once would save {saving:.0%} of the tokens, but the rows would share "
            "their dropout or other noise. To accept that, add --share_prefixes."
        )


def verify_fast_paths(job: Job, model: nn.Module) -> None:
    """Test which optimisations, such as packing, leave the model's results unchanged.

    The result and the model are stored in `job.loaded`. The model must already be on its devices.
    """
    task, job.loaded.module, job.loaded.device = job.task, model, job.world.device
    if task.head.writes_text:
        task.encoder.adapt_generation(model.generation_config)
    if task.rewarded:
        for reward_model in task.rewarded.rewards.models:
            reward_model.load(job.world.device)
    _keep(job, remembered(job, probe_runner(job), check_model))


def verify_lengths(job: Job, splits: Iterable[Rows]) -> None:
    """Test that the enabled optimisations, such as packing, are still exact at the sizes of these rows.

    Two sizes are tested. One is the token count of the largest micro-batch. The other is the length of the longest row,
    leaving out rows that are so long that they always run alone.
    """
    sizes = [
        (_longest_beside_another(job, table, rows is job.train), job.most_tokens(table, rows is job.train))
        for rows in splits
        for table in (job.task.objective.scored_rows(rows) if rows.column("items").any() else [rows])
    ]
    longest, tokens = np.max(sizes, axis=0).tolist()
    paths = _checked_at(job, longest, tokens)
    if job.task.teacher and (teacher := job.second_model):
        with teacher.loaded.running():
            teacher.loaded.paths = _checked_at(teacher, longest, tokens)
    _keep(job, paths)


def _checked_at(job: Job, longest: int, tokens: int) -> FastPaths:
    if job.loaded.paths.checked_length:
        # After the first call there is seldom anything left to test, and so nothing worth remembering.
        return check_lengths(probe_runner(job), longest, tokens)
    return remembered(job, probe_runner(job), check_lengths, longest, tokens)


def _keep(job: Job, paths: FastPaths) -> None:
    """Store in the job which optimisations are enabled, after turning off any that its teacher model cannot use.

    Raise a `UserError` if the ranks disagree on which are enabled.
    """
    if job.task.teacher:
        paths = shared_with_teacher(probe_runner(job).with_paths(paths), job.loaded.second.paths)
    verdicts = job.world.gather((paths.disabled_reasons, paths.isolation_length))
    if any(verdict != verdicts[0] for verdict in verdicts):
        raise UserError(f"The ranks disagree on how the model can run ({verdicts}). Use devices of one kind.")
    job.loaded.paths = paths


def _longest_beside_another(job: Job, rows: Rows, training: bool) -> int:
    """Return the length of the longest sequence that may be in a batch with another sequence.

    The start-up checks can leave out longer sequences, because those run alone.
    """
    task, index = job.task, rows.sequences
    # The longest row counts in these cases. The sequences of a pair, or a prompt's completions, share a batch at any
    # length, and sequence parallelism is checked at every position.
    if task.sequences_per_row > 1 or task.sampling or job.loaded.sequence_shard:
        return max(rows.longest())
    lengths, budget = index.sizes.max(axis=1), job.token_budget(rows) if training else job.evaluation_budget(rows)
    longest = int(lengths[index.sizes.sum(axis=1) <= budget].max(initial=1))
    # Rows that are made from others, as for KTO's baseline, have no prompts and get no predictions.
    if training or "prompt_size" not in rows.table.column_names:
        return longest
    # Prediction batches are sized by prompt length, so a row can share one only if two such prompts fit the budget.
    if job.prompt_budget is None:
        return int(lengths.max())
    half = job.prompt_budget // 2
    return max(longest, min(half, int(lengths[rows.column("prompt_size")[index.rows] <= half].max(initial=1))))
