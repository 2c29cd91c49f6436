"""The task that fits a model and its rows."""

from dataclasses import replace

from ds_toolkit.config.settings import FLAGS, Settings
from ds_toolkit.data.labelled import labelled_columns, looks_labelled
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import first_record
from ds_toolkit.errors import UserError
from ds_toolkit.models.source import ModelSource, generating_task
from ds_toolkit.tasks.causal_lm import CausalLM
from ds_toolkit.tasks.classification import Classification
from ds_toolkit.tasks.embedding import Embedding
from ds_toolkit.tasks.seq2seq import Seq2Seq
from ds_toolkit.tasks.text import TextTask

_TASKS: dict[str, type[TextTask]] = {task.name: task for task in (CausalLM, Seq2Seq, Classification, Embedding)}


def choose_task(source: ModelSource, settings: Settings, training: Source | None = None) -> TextTask:
    name, kind = settings.task or _inferred(source, settings, training), source.config.model_type
    task = _TASKS[name]
    if task.generates and name != generating_task(source.config):
        raise UserError(f"--task is {name}, but a {kind} model does {generating_task(source.config)}. Drop --task.")
    if source.adapter and name != source.task and not (task is Classification and training):
        raise UserError(f"{source.adapter} is an adapter for {source.task}, not {name}. `ds-toolkit export` it first.")
    built = replace(source, task=name, sentence=None)
    is_built = type(source.config) in built.auto_class._model_mapping or getattr(source.config, "auto_map", None)
    if task.generates and (not is_built or source.is_encoder):
        raise UserError(f"A {kind} model cannot generate text. Use a causal language model or an encoder-decoder.")
    if not is_built or (task is Embedding and source.config.is_encoder_decoder and "t5" not in kind):
        raise UserError(f"transformers has no {kind} model for {name}. Use an encoder, such as BERT.")
    for flag in sorted({flag for other in _TASKS.values() for flag in other.own_flags} - set(task.own_flags)):
        if (value := getattr(settings, flag)) and value != FLAGS[flag].default:
            raise UserError(f"--{flag} does nothing in {name}. Drop it, or choose another --task.")
    settings = settings.updated({"task": name})
    if issubclass(task, Classification | Embedding):
        return task(source, settings, training)
    return task(built, settings)


def _inferred(source: ModelSource, settings: Settings, training: Source | None) -> str:
    if settings.embedding_loss or settings.pooling:
        return "embedding"
    if settings.problem_type or settings.label_separator or source.task == "classification":
        return "classification"
    can_generate = not (source.is_encoder or source.task == "embedding")
    if training is None:
        return source.task if can_generate or source.task == "embedding" else "classification"
    fields = first_record(training).fields
    if can_generate and not settings.text_columns and (settings.source_column or not looks_labelled(fields)):
        return source.task
    columns = labelled_columns(fields, settings, training.name)
    is_compared = source.task == "embedding" or not (columns.label or columns.score)
    return "embedding" if len(columns.texts) > 1 and is_compared else "classification"
