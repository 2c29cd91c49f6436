"""Run the batches that need the most memory before training starts, so that a run that does not fit fails at once.

The first micro-batches of the largest step run forward and backward as in training. Their gradients are reduced across
the ranks, and then discarded.
"""

import torch

from ds_toolkit.config.strategy import state_width
from ds_toolkit.train.recovery.worst_case import StepsAhead
from ds_toolkit.train.step.meter import WARM_UP_STEPS
from ds_toolkit.train.trainer import StepTrainer

# A run that is predicted to use at most this fraction of the memory starts without a trial of its largest step.
_AMPLE_FILL = 0.5


def try_worst_case(trainer: StepTrainer, predicted_fill: float | None = None) -> None:
    """Run the largest training step and the largest evaluation batches, to find an out-of-memory error early.

    `predicted_fill` is the fraction of the memory that the planner expects a step to need. The weights do not change.
    All ranks call this together.
    """
    job, model = trainer.job, trainer.rank_model
    steps_left = trainer.state.max_steps - trainer.state.global_step
    # Skip this test for a user's own module, because it would change state such as a batch norm's statistics. Also skip
    # it if the task samples its rows, because those are not known yet.
    if steps_left <= WARM_UP_STEPS or not job.task.has_tokens or job.task.sampling:
        return
    tries_step = predicted_fill is None or predicted_fill > _AMPLE_FILL
    evaluates = job.validation is not None and (job.settings.do_eval or trainer.args.eval_strategy != "no")
    # With ample room for the optimizer's state, the evaluation at the start is trial enough.
    tries_validation = evaluates and (tries_step or not trainer.args.eval_on_start)
    if not (tries_step or tries_validation or job.test is not None):
        return
    trainer.show_phase("trying the batches that need the most memory")
    gpus = [device for device in job.devices if device.type == "cuda"]
    with torch.random.fork_rng(gpus), model.during("trial"), trainer.meter.within_limit():
        with model.during("optimizer"):
            # Allocate as much memory as the optimizer's state will take from the first step on.
            width = 0 if job.settings.optim.startswith("paged") else state_width(job.settings.optim)
            ballast = [
                master.new_empty(int(width * master.numel()), dtype=torch.uint8)
                for master in model.state().masters_without_state()
            ]
        if tries_step:
            for indices in StepsAhead(job, steps_left).worst(job.layout(job.token_budget(job.rows))):
                trainer.runner.rehearse(indices)
        with model.during("evaluation"), trainer.inferring():
            if tries_validation and job.validation is not None:
                trainer.evaluator.try_largest(trainer.network, job.validation, bool(job.settings.predict_with_generate))
            if job.test is not None:
                trainer.evaluator.try_largest(trainer.network, job.test, generate=True)
        del ballast
