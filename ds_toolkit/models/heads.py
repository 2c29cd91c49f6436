"""The kinds of output head that a model can have. Tasks with different objectives can share a head."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ds_toolkit.compat.transformers.private import model_classes

# The name of the only label of a reward model, and of a reranker, that this toolkit has trained.
REWARD_LABEL, RELEVANCE_LABEL = "reward", "relevance"


class Head(Enum):
    """A kind of output layer. Each member names the transformers auto class that builds it, and PEFT's task type."""

    CAUSAL_LM = "AutoModelForCausalLM", "CAUSAL_LM"
    SEQ2SEQ_LM = "AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"
    CLASSIFIER = "AutoModelForSequenceClassification", "SEQ_CLS"
    TOKEN_CLASSIFIER = "AutoModelForTokenClassification", "TOKEN_CLS"
    # PEFT has no task type for speech: its wrapper for encoder-decoders would pass `input_ids`.
    SPEECH = "AutoModelForSpeechSeq2Seq", None
    # The model's body alone, which outputs its last hidden states.
    NONE = "AutoModel", None

    def __init__(self, auto_class_name: str, peft_task_type: str | None) -> None:
        self.auto_class_name, self.peft_task_type = auto_class_name, peft_task_type

    @property
    def generates(self) -> bool:
        """Whether the model continues or answers a text."""
        return self in (Head.CAUSAL_LM, Head.SEQ2SEQ_LM)

    @property
    def writes_text(self) -> bool:
        """Whether the model outputs text, whatever its input is. Such a model has a generation config."""
        return self.generates or self is Head.SPEECH

    @property
    def has_target_stack(self) -> bool:
        """Whether a row's target passes through blocks of its own: an encoder-decoder's decoder."""
        return self in (Head.SEQ2SEQ_LM, Head.SPEECH)

    @property
    def has_labels(self) -> bool:
        """Whether the last layer has one output for each label in the model's config."""
        return self in _LABEL_HEADS.values()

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
        if self is Head.SPEECH:
            return language_head(config) is self
        return type(config) in model_classes(self.auto_class(config)) or bool(getattr(config, "auto_map", None))


# The heads that have labels, by the ending of their classes' names.
_LABEL_HEADS = {"ForSequenceClassification": Head.CLASSIFIER, "ForTokenClassification": Head.TOKEN_CLASSIFIER}


def language_head(config: PreTrainedConfig) -> Head:
    """Return the head with which this architecture writes text."""
    if config.model_type == "whisper":
        return Head.SPEECH
    return Head.SEQ2SEQ_LM if config.is_encoder_decoder else Head.CAUSAL_LM


def is_reward_model(config: Any) -> bool:
    """Whether the config belongs to a reward model that this toolkit trained."""
    return bool(config.id2label == {0: REWARD_LABEL})


def is_reranker(config: Any) -> bool:
    """Whether the config belongs to a reranker that this toolkit trained."""
    return bool(config.id2label == {0: RELEVANCE_LABEL} and not config.problem_type)


def label_head(class_names: Sequence[str] | None) -> Head | None:
    """Return the head with labels that one of these model classes has, such as a config's `architectures`, or None."""
    return next((head for name in class_names or () for end, head in _LABEL_HEADS.items() if name.endswith(end)), None)


def is_classifier(config: PreTrainedConfig) -> bool:
    """Whether the config is that of a classifier of texts or of tokens."""
    return label_head(config.architectures) is not None


def head_of(model: PreTrainedModel) -> Head | None:
    """Return a loaded model's head, or None for an unsupported kind, such as a masked language model's head."""
    if head := label_head([type(model).__name__]):
        return head
    if model.can_generate():
        return language_head(model.config)
    return Head.NONE if model.base_model is model or "Encoder" in type(model).__name__ else None


def label_layer(model: nn.Module) -> str:
    """Return the path of a classifier's last linear layer, which outputs one logit for each label."""
    return [str(path) for path, module in model.named_modules() if isinstance(module, nn.Linear)][-1]
