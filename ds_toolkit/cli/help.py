"""Describe each command, and choose the flags that the command's --help lists.

A command also accepts flags that its --help does not list, so that the same settings file works for all commands.
"""

from collections.abc import Collection
from typing import NamedTuple

from ds_toolkit.config import groups
from ds_toolkit.config.facts import Fact
from ds_toolkit.config.settings import ALL_FLAGS, flags_with
from ds_toolkit.config.task_flags import BUILT_IN_TASKS, TASK_SPECIFIC, flags_class_of, flags_of_task
from ds_toolkit.config.trainer_flags import FORWARDED

DESCRIPTIONS = {
    "train": "Fine-tune a model. With no flags, train a small model on a small sample.",
    "evaluate": "Score a model or adapter on validation rows, or write predictions for test rows.",
    "compare": "Score runs and their base model on the same rows, with an interval for each difference.",
    "sweep": "Try several values of train's flags, or find the learning rate, and keep the best run.",
    "generate": "Generate text from a file of prompts, one prompt or no prompt, on one or more devices.",
    "chat": "Talk to a model in the terminal, in the prompt format that it was trained with.",
    "config": "Write the DeepSpeed JSON of a strategy, check your DeepSpeed JSON, or convert another tool's settings.",
    "plan": "Predict each strategy's memory and speed from the model's config, and print the command to run.",
    "benchmark": "Compare the strategies on equal work: speed, memory, traffic, and whether the loss agrees.",
    "doctor": "Check the installation and the interconnect. With a job's flags, say what slows its steps down.",
    "export": "Write a run or a checkpoint as a plain model, or as GGUF that is verified on llama.cpp or Ollama.",
}


class Help(NamedTuple):
    """The flags that a command's --help lists, and a closing remark about the flags that are not listed."""

    flags: Collection[str]
    remark: str = ""

    def listed(self, task: str | None) -> set[str]:
        """Return the flags that --help lists for the command when --task is `task`.

        The flags that `task` declares are included, and flags that only other tasks accept are left out.
        """
        flags_class = flags_class_of(task)
        hidden = TASK_SPECIFIC.difference(flags_class.accepts if flags_class else ())
        return (set(self.flags) - hidden) | flags_of_task(task).keys()

    @property
    def epilog(self) -> str:
        plain = [f"--{name}" for name, flag in FORWARDED.items() if name in self.flags and not flag.metadata["help"]]
        forwarded = f"These TrainingArguments work as in transformers: {', '.join(plain)}." if plain else ""
        tasks = f"The tasks are {', '.join(BUILT_IN_TASKS)}. `%(prog)s --task NAME --help` also lists a task's flags."
        return " ".join(filter(None, (forwarded, self.remark, tasks)))


# The flags that load and prompt a model, that read and score rows, and that say where the results go.
_EVALUATION = {
    *groups.DataSettings.__annotations__,
    *groups.EvaluationSettings.__annotations__,
    *flags_with(Fact.GENERATE),
    *("tensor_parallel", "output_dir", "replace_run"),
} - {
    *("train_file", "train_weights", "validation_split", "dataset_train_split", "max_train_samples", "sample_every"),
    *("train_on_inputs", "assistant_only_loss", "early_stopping_patience", "early_stopping_threshold"),
}
NOT_FOR_COMPARE = {
    *("model_name_or_path", "test_file", "do_predict", "do_eval", "max_predict_samples", "sample_prompt", "dry_run"),
    "replace_run",
}
# The flags of `train` that matter most to a job's memory and speed.
_JOB = (
    *("model_name_or_path", "config_name", "lora_rank", "load_in_4bit", "train_file", "max_length", "strategy"),
    *("deepspeed", "global_batch_size", "per_device_train_batch_size", "activation_checkpointing", "task"),
)
_AS_IN_TRAIN = "Any other flag of `train` may describe the job too: see `ds-toolkit train --help`."
HELP = {
    "train": Help(ALL_FLAGS),
    "evaluate": Help(_EVALUATION),
    "compare": Help(_EVALUATION - NOT_FOR_COMPARE),
    "sweep": Help(
        {*_JOB, "validation_file", "validation_split", "metrics", "output_dir", "devices"},
        "Every flag of `train` works. Give a flag several values, as in `--lora_rank 8 32`, or a range, as in "
        "`--learning_rate 1e-5..1e-3`. If no flag has those, the learning rate is searched.",
    ),
    "plan": Help({*_JOB, "devices", "use_cpu", "bf16", "fp16", "memory_limit"}, _AS_IN_TRAIN),
    "doctor": Help({*_JOB, *flags_with(Fact.MACHINE)}, _AS_IN_TRAIN),
}
