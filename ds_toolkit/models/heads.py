"""The kinds of output head that a model can have. Tasks with different objectives can share a head."""

from enum import Enum
from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ds_toolkit.compat.transformers.private import model_classes

REWARD_LABEL = "reward"


class Head(Enum):
    """A kind of output layer. Each member names the transformers auto class that builds it, and PEFT's task type."""

    CAUSAL_LM = "AutoModelForCausalLM", "CAUSAL_LM"
    SEQ2SEQ_LM = "AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"
    CLASSIFIER = "AutoModelForSequenceClassification", "SEQ_CLS"
    # The model's body alone, which outputs its last hidden states.
    NONE = "AutoModel", None

    def __init__(self, auto_class_name: str, peft_task_type: str | None) -> None:
        self.auto_class_name, self.peft_task_type = auto_class_name, peft_task_type

    @property
    def generates(self) -> bool:
        return self in (Head.CAUSAL_LM, Head.SEQ2SEQ_LM)

    def auto_class(self, config: PreTrainedConfig) -> Any:
        if self is Head.NONE and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
            # For T5, this loads only the encoder.
            return transformers.AutoModelForTextEncoding
        is_wrapper = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if self is Head.CAUSAL_LM and is_wrapper and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            # A vision-language model that is given only text acts as a causal language model.
            return transformers.AutoModelForImageTextToText
        return getattr(transformers, self.auto_class_name)

    def exists_for(self, config: PreTrainedConfig) -> bool:
        """Whether transformers has a class with this head for the config's architecture.

        A model with remote code is assumed to have every head.
        """
        return type(config) in model_classes(self.auto_class(config)) or bool(getattr(config, "auto_map", None))


def language_head(config: PreTrainedConfig) -> Head:
    """Return the head with which this architecture generates text."""
    return Head.SEQ2SEQ_LM if config.is_encoder_decoder else Head.CAUSAL_LM


def is_reward_model(config: Any) -> bool:
    """Whether the config belongs to a reward model that this toolkit trained."""
    return bool(config.id2label == {0: REWARD_LABEL})


def is_classifier(config: PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def head_of(model: PreTrainedModel) -> Head | None:
    """Return a loaded model's head, or None for an unsupported kind, such as a masked language model's head."""
    if type(model).__name__.endswith("ForSequenceClassification"):
        return Head.CLASSIFIER
    if model.can_generate():
        return language_head(model.config)
    return Head.NONE if model.base_model is model or "Encoder" in type(model).__name__ else None


def label_layer(model: nn.Module) -> str:
    """Return the path of a classifier's last linear layer, which outputs one logit for each label."""
    return [str(path) for path, module in model.named_modules() if isinstance(module, nn.Linear)][-1]
