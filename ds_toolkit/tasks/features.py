"""Describes a task and a model by their features, such as "is an encoder-decoder" or "has 4-bit weights".

`config.exclusions` refuses a run whose features cannot be combined.
"""

from ds_toolkit.config import exclusions
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.task import Task

# The values in a config's `layer_types` that denote recurrent layers. A start-up check finds other recurrent layers.
_RECURRENT = {"linear_attention", "conv", "mamba", "hybrid"}


def features_of(task: type[Task], source: ModelSource) -> dict[exclusions.Feature, str]:
    """Return the features of a task and a model that may be incompatible with a flag or a strategy.

    The result maps each feature to the words that name it in an error message.
    """
    of_task = {exclusions.OWN_PASS: not task.can_be_split, exclusions.WHOLE_ROWS: not task.is_causal}
    if not task.has_tokens:
        return {feature: task.name for feature, is_on in of_task.items() if is_on}
    config, kind = source.config, f"a {source.config.model_type} model"
    of_task |= {
        exclusions.DECODER_TASK: task.head is Head.CAUSAL_LM or task.is_causal,
        exclusions.SEQ2SEQ: task.head is Head.SEQ2SEQ_LM,
        exclusions.CLASSIFIES: task.head is Head.CLASSIFIER,
        exclusions.TAGS: task.head is Head.TOKEN_CLASSIFIER,
        exclusions.SPEECH_TASK: task.head is Head.SPEECH,
        exclusions.NON_SPEECH_TASK: task.head is not Head.SPEECH,
        exclusions.TEXT_TASK: not task.takes_images,
        exclusions.UNSPLIT_TASK: not task.splits_rows,
        exclusions.UNSTREAMED_TASK: not (task.splits_rows or task.head is Head.SEQ2SEQ_LM),
        exclusions.DETERMINISTIC_TASK: task.is_deterministic,
    }
    of_model = {
        exclusions.DECODER: not (source.is_encoder or config.is_encoder_decoder),
        exclusions.ENCODER: source.is_encoder,
        exclusions.ENCODER_DECODER: config.is_encoder_decoder,
        exclusions.NO_CLASSIFIER: not Head.CLASSIFIER.exists_for(config),
        exclusions.NO_TOKEN_CLASSIFIER: not Head.TOKEN_CLASSIFIER.exists_for(config),
        exclusions.WHISPER: Head.SPEECH.exists_for(config),
        exclusions.NOT_WHISPER: not Head.SPEECH.exists_for(config),
        exclusions.HYBRID: _RECURRENT & set(getattr(config.get_text_config(), "layer_types", None) or ()),
    }
    found = {feature: f"the task {task.name}" for feature, is_on in of_task.items() if is_on}
    found |= {feature: kind for feature, is_on in of_model.items() if is_on}
    of_files = {exclusions.LORA: source.adapter, exclusions.IMAGES: source.processor}
    found |= {feature: feature.name for feature, is_on in of_files.items() if is_on}
    return found | ({exclusions.FOUR_BITS: "weights in 4 bits"} if source.quantisation else {})
