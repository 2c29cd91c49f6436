"""Before the first step, a trial of the most that the run will ask of its memory, so that a lack of it shows at once.

The fullest step's first micro-batches run as in training and exchange their gradients, which are then dropped.
"""

from functools import cache
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from ds_toolkit.config.strategy import state_width
from ds_toolkit.data.steps import plan_step
from ds_toolkit.engines.job import Job
from ds_toolkit.engines.meter import WARM_UP_STEPS
from ds_toolkit.engines.trainer import StepTrainer
from ds_toolkit.tasks.sampled import SampledTask
from ds_toolkit.tasks.text import TextTask

# The steps that are looked at where an epoch has fewer, and those of them that are scheduled.
_STEPS_AHEAD, _CANDIDATES = 1000, 4


def try_fullest(trainer: StepTrainer) -> None:
    """Try the fullest step and the largest batch of each evaluation. All ranks call this together."""
    job, steps_left = trainer.job, trainer.state.max_steps - trainer.state.global_step
    # A user's own module may keep state, such as a batch norm's, and sampled rows are not known yet.
    if steps_left <= WARM_UP_STEPS or not isinstance(job.task, TextTask) or isinstance(job.task, SampledTask):
        return
    gpus = [device for device in job.devices if device.type == "cuda"]
    with torch.random.fork_rng(gpus), trainer.phase.during("trial"), trainer.meter.within_limit():
        with trainer.phase.during("optimizer"):
            # It stands in for the state that the optimizer makes in its first step.
            width = 0 if job.settings.optim.startswith("paged") else state_width(job.settings.optim)
            ballast = [
                each.new_empty(int(width * each.numel()), dtype=torch.uint8)
                for each in trainer.rank_state().awaiting_state()
            ]
        for indices in fullest_steps(job, steps_left):
            trainer.try_step(trainer.model_wrapped, trainer.step_builder()[indices])
        is_evaluated = job.settings.do_eval or trainer.args.eval_strategy != "no"
        generates = bool(job.settings.predict_with_generate)
        with trainer.phase.during("evaluation"), trainer.inferring():
            for rows, generate in ((job.validation if is_evaluated else None, generates), (job.test, True)):
                if rows is not None:
                    trainer.evaluator.try_largest(trainer.network, rows, generate)
        del ballast


def fullest_steps(job: Job, steps_left: int) -> list[NDArray[np.int64]]:
    """Of the steps to come, the one with the fullest micro-batch, and any that may take more memory than that."""
    order = job.step_order()
    steps = list(islice(order.endless(), min(steps_left, max(len(order), _STEPS_AHEAD))))
    tokens = job.rows.sequences.row_tokens[np.concatenate(steps)]
    starts = np.cumsum([0, *map(len, steps[:-1])])
    totals, longest = np.add.reduceat(tokens, starts), np.maximum.reduceat(tokens, starts)
    layout = job.layout(job.token_budget(job.rows, job.settings.per_device_train_batch_size))

    @cache
    def micro_batches(at: int) -> list[list[int]]:
        """Each replica's micro-batches in a step, as their counts of tokens."""
        return [[each.computed_tokens for each in share] for share in plan_step(job.rows, steps[at], layout)]

    candidates = np.concatenate([each.argsort(kind="stable")[-_CANDIDATES:] for each in (totals, longest)])
    fullest = max(candidates, key=lambda at: (max(map(max, micro_batches(at))), longest[at]))
    chosen = [fullest]
    # Without a pack's kernel, attention may take the square of a row's length.
    if not layout.packed and longest[fullest] < longest.max():
        chosen.append(longest.argmax())
    # Only a step of several micro-batches holds gradients beside a pass, or coalesces them.
    if len(micro_batches(fullest)[0]) == 1 < len(micro_batches(totals.argmax())[0]):
        chosen.append(totals.argmax())
    return [steps[at] for at in dict.fromkeys(chosen)]
