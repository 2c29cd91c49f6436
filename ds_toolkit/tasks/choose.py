"""Chooses a run's task from the flags, the model and the data, and builds that task."""

from collections.abc import Mapping
from dataclasses import replace

from ds_toolkit.config.defaults import for_task
from ds_toolkit.config.exclusions import require_compatible
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.fields import Fields, by_plain_name
from ds_toolkit.data.records import Source
from ds_toolkit.data.schemas.generative import has_answer, has_chosen_and_rejected
from ds_toolkit.data.schemas.labelled import labelled_columns, looks_labelled, naming_columns
from ds_toolkit.data.schemas.preferences import verdict_column
from ds_toolkit.data.survey import nonempty_files, survey_of
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head, is_reward_model
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.features import features_of
from ds_toolkit.tasks.registry import built_in_tasks, task_class
from ds_toolkit.tasks.task import CustomMetrics, Task
from ds_toolkit.tokenize.prompt_format import PromptFormat
from ds_toolkit.utils.notices import notify

# The default task for each kind of output head. It applies unless a flag or the rows select another task.
USUAL_TASKS = {
    Head.CAUSAL_LM: "causal_lm",
    Head.SEQ2SEQ_LM: "seq2seq",
    Head.CLASSIFIER: "classification",
    Head.TOKEN_CLASSIFIER: "token_classification",
    Head.SPEECH: "speech_recognition",
    Head.NONE: "embedding",
}


def choose_task(
    source: ModelSource,
    settings: Settings,
    training: Source | None = None,
    splits: Mapping[str, Source] | None = None,
    metrics: CustomMetrics | None = None,
) -> Task:
    """Build the task that --task names. Without that flag, infer the task from the model and the data.

    Raise `UserError` if the model cannot do the task.
    """
    implied = settings.task or implied_task(source, settings, splits or ({"train": training} if training else {}))
    chosen = implied or USUAL_TASKS[_inferred_head(source, settings, training)]
    task, config = task_class(chosen), source.config
    name, head, kind = task.name, task.head, config.model_type
    require_compatible(settings, features_of(task, source))
    if source.adapter and head is not source.head and not (head.has_labels and training):
        raise UserError(
            f"{source.adapter} is an adapter for {USUAL_TASKS[source.head]}, not {name}. `ds-toolkit export` it first."
        )
    is_built = head.exists_for(config)
    if head.generates and not is_built:
        raise UserError(f"A {kind} model cannot generate text. Use a causal language model or an encoder-decoder.")
    if not is_built or (head is Head.NONE and config.is_encoder_decoder and "t5" not in kind):
        raise UserError(f"transformers has no {kind} model for {name}. Use an encoder, such as BERT.")
    settings = for_task(
        settings,
        chosen,
        task.flags_class,
        name=name,
        usual_learning_rate=task.usual_learning_rate,
        continues_adapter=bool(source.adapter),
        generates=task.generates_by_default or (head.generates and bool(metrics or settings.metrics)),
    )
    # This is a notice and not an error, because `--task summarization` sets --task_params for any model.
    if settings.task_params and head is not Head.SEQ2SEQ_LM:
        notify(f"--task_params does nothing in {name}. To put text before each source, give --source_prefix.")
    return replace(task.build(source, settings, training), custom_metrics=metrics or {})


def implied_task(source: ModelSource, settings: Settings, splits: Mapping[str, Source]) -> str | None:
    """Return the name of the task that the flags, the model or the data imply, or None if they imply no task.

    A teacher model implies distillation, and reward functions imply GRPO. Rows with a chosen and a rejected answer
    imply DPO for a causal language model, and the task "reward" for a classifier. A trained reward model that gets no
    training data also implies "reward". Any other task may claim the run, in its method `recognises`.
    """
    if settings.value("teacher_model_name_or_path"):
        return "distillation"
    if settings.has_rewards:
        return "grpo"
    if claiming := [name for name, task in built_in_tasks().items() if task.recognises(source, settings, splits)]:
        return claiming[0]
    is_classifier = source.head is Head.CLASSIFIER
    # The test file counts only for a classifier, because a generating model merely answers that file's prompts.
    rows = splits.get("train") or splits.get("validation") or (splits.get("test") if is_classifier else None)
    if is_classifier and is_reward_model(source.config) and "train" not in splits:
        return "reward"
    is_named = settings.source_column or settings.target_column or settings.dataset_text_field or settings.text_columns
    if rows is None or is_named or source.head is Head.NONE or source.is_encoder:
        return None
    files = [by_plain_name(survey_of(file).fields) for file in nonempty_files(rows)]
    if "train" in splits and source.head is Head.CAUSAL_LM and any(map(_is_judged, files)):
        raise UserError(
            f"{rows.name} has answers with a label that is true or false. To learn what to avoid from the false ones, "
            "add --task kto. To learn every answer, add --task causal_lm."
        )
    if not all(has_chosen_and_rejected(columns) and not looks_labelled(columns) for columns in files):
        return None
    if is_classifier:
        return "reward"
    return "dpo" if source.head is Head.CAUSAL_LM and not all(map(has_answer, files)) else None


def _is_judged(columns: Fields) -> bool:
    """Whether a file with these columns is data for KTO: each row has one answer, labelled as desirable or not.

    A label of true or false is enough to recognise such a file. A label of 0 or 1 is not enough: the file must then
    also have a column named `kto_tag` or `completion`.
    """
    if (label := verdict_column(columns)) is None or has_chosen_and_rejected(columns) or looks_labelled(columns):
        return False
    is_truth = str(columns[label]).strip().lower() in ("true", "false")
    return is_truth or label == "kto_tag" or "completion" in columns


def _inferred_head(source: ModelSource, settings: Settings, training: Source | None) -> Head:
    if settings.value("embedding_loss") or settings.value("pooling"):
        return Head.NONE
    if settings.value("problem_type") or settings.value("label_separator") or source.head is Head.CLASSIFIER:
        return Head.CLASSIFIER
    can_generate = source.head.generates and not source.is_encoder
    if training is None:
        return source.head if can_generate or source.head is Head.NONE else Head.CLASSIFIER
    files = [(file.name, survey_of(file).fields) for file in nonempty_files(training)]
    is_named = settings.source_column or settings.dataset_text_field or settings.applies_chat_template
    remembered = PromptFormat.stored_in(source)
    has_its_columns = "target_column" in remembered.columns and any(
        remembered.naming_columns(settings, fields, needs_targets=True) is not settings for _, fields in files
    )
    is_named = is_named or source.processor or has_its_columns
    are_labelled = all(looks_labelled(fields) for _, fields in files)
    if can_generate and not settings.text_columns and (is_named or not are_labelled):
        return source.head
    heads = {_head_for_texts(source, settings, fields, name): name for name, fields in files}
    if len(heads) > 1:
        raise UserError(
            f"{heads[Head.CLASSIFIER]} has rows for classification, and {heads[Head.NONE]} has rows for embeddings. "
            "Give files of one kind, or choose with --task."
        )
    return next(iter(heads))


def _head_for_texts(source: ModelSource, settings: Settings, fields: Fields, file: str) -> Head:
    stored = source.stored_inputs
    named = naming_columns(settings, fields, stored.text_columns, stored.target_column)
    columns = labelled_columns(fields, named, file)
    is_compared = source.head is Head.NONE or not (columns.label or columns.score)
    return Head.NONE if len(columns.texts) > 1 and is_compared else Head.CLASSIFIER
