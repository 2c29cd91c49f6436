"""What a model outputs. Tasks with different objectives can share a head."""

from enum import Enum
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from ds_toolkit.compat.transformers.private import model_classes

REWARD_LABEL = "reward"


class Head(Enum):
    """A kind of output layer, with transformers' auto class and PEFT's task type for it."""

    CAUSAL_LM = "AutoModelForCausalLM", "CAUSAL_LM"
    SEQ2SEQ_LM = "AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"
    CLASSIFIER = "AutoModelForSequenceClassification", "SEQ_CLS"
    # The model's body alone, which outputs its last hidden states.
    NONE = "AutoModel", None

    @property
    def generates(self) -> bool:
        return self in (Head.CAUSAL_LM, Head.SEQ2SEQ_LM)

    @property
    def peft_task_type(self) -> str | None:
        task_type: str | None = self.value[1]
        return task_type

    def auto_class(self, config: PreTrainedConfig) -> Any:
        if self is Head.NONE and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
            # Of T5, the encoder alone.
            return transformers.AutoModelForTextEncoding
        is_wrapper = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if self is Head.CAUSAL_LM and is_wrapper and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            # Given text alone, it is a causal language model.
            return transformers.AutoModelForImageTextToText
        return getattr(transformers, self.value[0])

    def exists_for(self, config: PreTrainedConfig) -> bool:
        """Whether transformers has this architecture with this head. A model's own code is taken to."""
        return type(config) in model_classes(self.auto_class(config)) or bool(getattr(config, "auto_map", None))


def language_head(config: PreTrainedConfig) -> Head:
    """The head with which this architecture generates text."""
    return Head.SEQ2SEQ_LM if config.is_encoder_decoder else Head.CAUSAL_LM


def is_reward_model(config: Any) -> bool:
    """Whether a config is of a reward model that was trained here."""
    return bool(config.id2label == {0: REWARD_LABEL})


def is_classifier(config: PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def head_of(model: PreTrainedModel) -> Head | None:
    """A loaded model's head, or None if it has one of another kind, such as a masked language model's."""
    if type(model).__name__.endswith("ForSequenceClassification"):
        return Head.CLASSIFIER
    if model.can_generate():
        return language_head(model.config)
    return Head.NONE if model.base_model is model or "Encoder" in type(model).__name__ else None
