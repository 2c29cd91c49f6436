"""Which settings each command's --help lists. A command also reads the others, so that one file serves them all."""

from collections.abc import Collection
from typing import NamedTuple

from ds_toolkit.config import groups
from ds_toolkit.config.facts import Fact
from ds_toolkit.config.settings import ALL_FLAGS, flags_with
from ds_toolkit.config.trainer_flags import FORWARDED


class Help(NamedTuple):
    """The settings that a command's --help lists, and what it says of the others."""

    flags: Collection[str]
    remark: str = ""

    @property
    def epilog(self) -> str:
        plain = [f"--{name}" for name, flag in FORWARDED.items() if name in self.flags and not flag.metadata["help"]]
        if not plain:
            return self.remark
        return f"These TrainingArguments work as in transformers: {', '.join(plain)}. {self.remark}".strip()


def _evaluation_flags() -> set[str]:
    """What loads and prompts a model, what reads and scores rows, and where the results go."""
    mixed = {*groups.DataSettings.__annotations__, *groups.EvaluationSettings.__annotations__}
    for_training = {
        *("train_file", "train_weights", "validation_split", "dataset_train_split", "max_train_samples"),
        *("train_on_inputs", "assistant_only_loss", "early_stopping_patience", "early_stopping_threshold"),
        "sample_every",
    }
    others = {"reference_model", "reward_funcs", "label_separator", "tensor_parallel", "output_dir", "replace_run"}
    return (mixed - for_training) | others | set(flags_with(Fact.GENERATE))


# The flags of `train` that matter most to a job's memory and speed.
_JOB = (
    *("model_name_or_path", "config_name", "lora_rank", "load_in_4bit", "train_file", "max_length", "strategy"),
    *("deepspeed", "global_batch_size", "per_device_train_batch_size", "activation_checkpointing"),
)
_AS_IN_TRAIN = "Any other flag of `train` may describe the job too: see `ds-toolkit train --help`."
_OF_THE_LOSS = "The flags that shape a loss, such as --beta, work as in `ds-toolkit train --help`."
HELP = {
    "train": Help(ALL_FLAGS),
    "evaluate": Help(_evaluation_flags(), _OF_THE_LOSS),
    "plan": Help({*_JOB, "devices", "use_cpu", "bf16", "fp16", "memory_limit"}, _AS_IN_TRAIN),
    "doctor": Help({*_JOB, *flags_with(Fact.MACHINE)}, _AS_IN_TRAIN),
}
