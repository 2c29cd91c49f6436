"""The task of supervised fine-tuning for a decoder model, by next-token prediction.

The loss covers every token of a plain text. For a prompt with an answer, or a chat, it covers only the answers.
"""

from typing import Self

from ds_toolkit.batching.collate import DecoderCollator
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.records import Source
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.parts.balancing import with_balancing, with_config_coefficient, without_router_loss
from ds_toolkit.tasks.parts.cross_entropy import CrossEntropy
from ds_toolkit.tasks.parts.generator import DecoderFlags, TextGenerator
from ds_toolkit.tasks.task import Task
from ds_toolkit.tokenize.decoder import SupervisedEncoder


class CausalLmFlags(DecoderFlags, task="causal_lm"):
    """Lists the general flags, such as --packing, that a run with --task causal_lm accepts."""

    accepts = (
        *DecoderFlags.accepts,
        *("train_on_inputs", "packing", "dataset_text_field", "label_smoothing_factor", "router_aux_loss_coef"),
    )


class CausalLM(Task):
    """Fine-tunes a decoder by next-token prediction, on plain texts, on prompts with answers, or on chats."""

    name = "causal_lm"
    flags_class = CausalLmFlags
    head = Head.CAUSAL_LM
    loss_metrics = ("mean_token_accuracy",)
    is_causal = can_pack = splits_rows = takes_images = True

    @classmethod
    def build(cls, source: ModelSource, settings: Settings, training: Source | None) -> Self:
        settings = with_config_coefficient(settings, source)
        encoder = SupervisedEncoder(without_router_loss(source), settings)
        objective = with_balancing(CrossEntropy(settings.label_smoothing_factor), encoder)
        return cls(encoder, DecoderCollator(encoder), objective, TextGenerator(encoder))
