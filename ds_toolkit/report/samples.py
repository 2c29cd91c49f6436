"""Show the model's answer to one prompt: before and after training, and every few steps in between."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from transformers import TrainerState

from ds_toolkit.report.screen import Screen
from ds_toolkit.train.trainer import StepTrainer, TrainerHook

# If a row has no prompt because all of its text is learnt, this many tokens from its start serve as the prompt.
_OPENING_TOKENS = 8


def sample(trainer: StepTrainer, label: str) -> dict[str, str]:
    """Generate the model's answer to the sample prompt, and return `{"prompt": prompt, label: answer}`.

    The result is empty if the task generates no text, or if the user gave neither --sample_prompt nor --sample_every.

    All ranks must call this function together. An error in generation is normally delayed until the ranks next check
    whether to stop. If the forward pass runs collectives, the error is raised at once instead.
    """
    job, task, prompt = trainer.job, trainer.job.task, trainer.job.settings.sample_prompt
    if not task.generates:
        return {}
    if prompt and job.source.tokenizer is not None:
        row = task.encoder.encode(job.rows.schema.ask(prompt))
    elif job.settings.sample_every:
        (row,) = (job.validation or job.rows).take([0])
        if row["prompt_size"] == 1:
            row["prompt_size"] = min(_OPENING_TOKENS, row["source_size"] - 1) or 1
        prompt = task.encoder.decode(row["input_ids"][: row["prompt_size"]]).strip()
    else:
        return {}
    shown = {"prompt": prompt}
    trainer.show_phase("answering the sample prompt")
    # Defer an error only if forward passes run no collectives, because otherwise the other ranks would hang in one.
    works_alone = job.world.size == 1 or not job.ranks_share_passes
    with trainer.inferring(), trainer.stopping.holding() if works_alone else nullcontext():
        shown[label] = task.generator.predict(job.loaded, [row], trainer.evaluator.synced_gpus)[0].text
    return shown


@dataclass(eq=False)
class SampleReport(TrainerHook):
    """A Trainer callback that prints the model's answer to one prompt every --sample_every steps."""

    screen: Screen

    def on_step_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        every = self.trainer.job.settings.sample_every
        if every and state.global_step % every == 0:
            shown = sample(self.trainer, f"at step {state.global_step} ")
            with self.trainer.stopping.holding():
                self.screen.facts(shown)
            self.trainer.meter.restart_clock()
