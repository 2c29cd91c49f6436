"""Before the first step, a trial of the most that the run will ask of its memory, so that a lack of it shows at once.

The fullest step's first micro-batches run as in training and exchange their gradients, which are then dropped.
"""

import torch

from ds_toolkit.config.strategy import state_width
from ds_toolkit.rl.sampling import SampledTask
from ds_toolkit.tokenize.encoder import TextTask
from ds_toolkit.train.meter import WARM_UP_STEPS
from ds_toolkit.train.trainer import StepTrainer
from ds_toolkit.train.worst_case import StepsAhead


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
        for indices in StepsAhead(job, steps_left).worst(job.layout(job.token_budget(job.rows))):
            trainer.try_step(trainer.model_wrapped, trainer.step_builder()[indices])
        is_evaluated = job.settings.do_eval or trainer.args.eval_strategy != "no"
        generates = bool(job.settings.predict_with_generate)
        with trainer.phase.during("evaluation"), trainer.inferring():
            for rows, generate in ((job.validation if is_evaluated else None, generates), (job.test, True)):
                if rows is not None:
                    trainer.evaluator.try_largest(trainer.network, rows, generate)
        del ballast
