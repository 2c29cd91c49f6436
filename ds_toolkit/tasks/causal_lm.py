"""The task of supervised fine-tuning for a decoder model, by next-token prediction.

The loss covers every token of a plain text. For a prompt with an answer, or a chat, it covers only the answers.
"""

from dataclasses import replace
from typing import Self

from ds_toolkit.batching.collate import DecoderCollator
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.records import Source
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.parts.balancing import (
    BalancedCrossEntropy,
    BalancingCollator,
    may_define_balancing_loss,
    without_router_loss,
)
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
        config = source.config.get_text_config()
        is_unset = settings.router_aux_loss_coef is None
        if is_unset and getattr(config, "output_router_logits", False) and may_define_balancing_loss(source):
            settings = replace(settings, router_aux_loss_coef=getattr(config, "router_aux_loss_coef", None))
        encoder = SupervisedEncoder(without_router_loss(source), settings)
        cross_entropy, generator = CrossEntropy(settings.label_smoothing_factor), TextGenerator(encoder)
        if coefficient := settings.router_aux_loss_coef:
            if not may_define_balancing_loss(encoder.source):
                raise UserError(
                    f"A {source.config.model_type} model defines no balancing loss, so --router_aux_loss_coef would do "
                    "nothing. Drop it."
                )
            if settings.do_train is not False:
                balanced = BalancedCrossEntropy(cross_entropy, coefficient)
                return cls(encoder, BalancingCollator(DecoderCollator(encoder)), balanced, generator)
        return cls(encoder, DecoderCollator(encoder), cross_entropy, generator)
