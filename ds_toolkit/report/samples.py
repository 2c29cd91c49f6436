"""The model's answer to one prompt: before and after training, and every few steps in between."""

from dataclasses import dataclass
from typing import Any

from transformers import TrainerState

from ds_toolkit.engines.hooks import TrainerHook
from ds_toolkit.engines.trainer import StepTrainer
from ds_toolkit.report.screen import Screen
from ds_toolkit.tasks.language_model import LanguageModelTask

# Of a text that is all to be learnt, this many tokens make the prompt.
_OPENING_TOKENS = 8


def sample(trainer: StepTrainer, label: str) -> dict[str, str]:
    """Generate the sample answer, on all ranks together. Empty where none is asked for."""
    job, task, prompt = trainer.job, trainer.job.task, trainer.job.settings.sample_prompt
    if not isinstance(task, LanguageModelTask):
        return {}
    if prompt and job.source.tokenizer is not None:
        row = task.encode(job.rows.shape.ask(prompt))
    elif job.settings.sample_every:
        (row,) = (job.validation or job.rows).take([0])
        if row["prompt_size"] == 1:
            row["prompt_size"] = min(_OPENING_TOKENS, row["source_size"] - 1) or 1
        prompt = task.decode(row["input_ids"][: row["prompt_size"]]).strip()
    else:
        return {}
    with trainer.inferring():
        (answer,) = task.predict([row], synced_gpus=trainer.evaluator.synced_gpus)
    return {"prompt": prompt, label: answer.text}


@dataclass(eq=False)
class SampleReport(TrainerHook):
    """Shows a sample answer every --sample_every steps."""

    screen: Screen

    def on_step_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        every = self.trainer.job.settings.sample_every
        if every and state.global_step % every == 0:
            self.screen.facts(sample(self.trainer, f"at step {state.global_step} "))
            self.trainer.meter.restart_clock()
