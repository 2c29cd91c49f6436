"""The task that fits a model."""

from ds_toolkit.errors import UserError
from ds_toolkit.models.source import ModelSource
from ds_toolkit.settings import Settings
from ds_toolkit.tasks.base import Task
from ds_toolkit.tasks.causal_lm import CausalLM
from ds_toolkit.tasks.seq2seq import Seq2Seq


def choose_task(source: ModelSource, settings: Settings) -> Task:
    task = Seq2Seq if source.config.is_encoder_decoder else CausalLM
    kind = source.config.model_type
    if settings.task not in (None, task.name):
        raise UserError(f"--task is {settings.task}, but a {kind} model does {task.name}. Drop --task.")
    if type(source.config) not in task.auto_class._model_mapping and not getattr(source.config, "auto_map", None):
        raise UserError(f"A {kind} model cannot generate text. Use a causal language model or an encoder-decoder.")
    return task(source, settings)
