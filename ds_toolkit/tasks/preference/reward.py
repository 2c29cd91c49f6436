"""The task that trains a reward model, which is a decoder with one scalar output.

It is trained on pairs of a chosen and a rejected answer, with the Bradley-Terry loss.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from ds_toolkit.batching.batches import BatchFormat, ModelBatch
from ds_toolkit.batching.collate import DecoderCollator
from ds_toolkit.config.facts import CHECKED, flag
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.task_flags import TaskFlags
from ds_toolkit.data.examples import IGNORED, Chat, Example, Preference, RowSchema
from ds_toolkit.data.fields import Fields, by_plain_name
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row
from ds_toolkit.data.schemas.generative import has_chosen_and_rejected, recognise
from ds_toolkit.data.schemas.preferences import pair_schema
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import REWARD_LABEL, Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.attention.ulysses import ELSEWHERE
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, Objective
from ds_toolkit.tasks.parts.predictor import Predictor
from ds_toolkit.tasks.preference.pairs import REWARD_METRICS, reward_metrics, summed
from ds_toolkit.tasks.task import Task
from ds_toolkit.tokenize.chat import Encoded
from ds_toolkit.tokenize.decoder import DecoderEncoder
from ds_toolkit.tokenize.delimiters import LITERAL_CONTROL_TOKEN
from ds_toolkit.tokenize.pairs import judged_row, show_pair, why_alike
from ds_toolkit.tokenize.rendered import RENDERED
from ds_toolkit.utils.notices import notify


class RewardFlags(TaskFlags, task="reward"):
    """The flags of --task reward, which trains a reward model."""

    accepts = ("chat_template", "apply_chat_template", "system_prompt", "chat_template_kwargs", "share_prefixes")

    center_rewards_coefficient: float = flag(
        0.0, "the weight of a penalty that pulls each pair's mean reward towards zero", CHECKED, at_least=0
    )


class RewardEncoder(DecoderEncoder):
    """Tokenises a preference pair for a reward model, as two sequences that each hold the prompt and one answer.

    A row of a test file may have a single sequence instead of a pair.
    """

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        super().__init__(source, settings, Head.CLASSIFIER)
        replaces_head = source.head.has_labels and (source.head, source.config.num_labels) != (Head.CLASSIFIER, 1)
        if settings.do_train is False and (replaces_head or source.head is not Head.CLASSIFIER):
            raise UserError("This model has no trained reward head. Train one first, with --train_file.")
        if replaces_head:
            notify(f"The model's head has {source.config.num_labels} outputs, so it is replaced.")
        config: Any = copy.deepcopy(source.config)
        config.problem_type, config.id2label, config.label2id = "regression", {0: REWARD_LABEL}, {REWARD_LABEL: 0}
        self.source = replace(self.source, config=self.with_pad_token(config), replaces_head=replaces_head)

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        is_single = split == "test" and not has_chosen_and_rejected(by_plain_name(fields))
        settings = self.prompting.with_prompt_column(fields)
        return self.adopt(
            recognise(fields, settings, source, True) if is_single else pair_schema(fields, settings, source)
        )

    def encode(self, example: Example) -> Row:
        if not isinstance(example, Preference):
            return judged_row(self, [self._whole(example)]) | {"items": 0}
        row = judged_row(self, [self._whole(example.chosen), self._whole(example.rejected)])
        return row | {"score": example.margin, "reference": None, "learnt": row["items"]}

    def _whole(self, example: Example) -> Encoded:
        """Tokenise a prompt with one answer, in the same way as when the trained reward model later scores a text.

        Every token is marked as a target token, because the reward scores the whole sequence.
        """
        if isinstance(example, Chat):
            example = replace(example, first_learnt=len(example.messages))
        encoded = self.sequences.of(example)[-1].encoded
        remark = encoded.remark if encoded.remark in (RENDERED, LITERAL_CONTROL_TOKEN) else None
        return encoded._replace(labels=encoded.tokens, answers=encoded.tokens, remark=remark)

    def show(self, row: Row) -> str:
        return show_pair(self, row | {"labels": [IGNORED] * len(row["labels"])})

    def why_unlearnt(self, is_cut: bool) -> str:
        return why_alike(self.max_length, is_cut)


class RewardBatch(ModelBatch):
    """A reward model's micro-batch of preference pairs. Its sequences alternate between chosen and rejected."""

    # (sequences,): the index, in this rank's flattened input, of the token at which each sequence is scored.
    positions: Tensor
    # (rows,): `margins` is by how much the chosen reward should exceed the rejected one. `is_real` is false for a dummy
    # row that only fills the batch.
    margins: Tensor
    is_real: Tensor


@dataclass(frozen=True)
class RewardCollator:
    """Builds a reward model's micro-batch from preference pairs, and finds the position that scores each sequence.

    As in transformers, that position is the sequence's last token that is not padding.
    """

    decoder: DecoderCollator

    def __call__(self, rows: list[Row], form: BatchFormat) -> RewardBatch:
        sequences, pad_id = self.decoder.sequences_of(rows, form, per_row=2), self.decoder.encoder.pad_id
        batch, places = self.decoder.lay_out(sequences, form)
        lengths = np.array([row["source_size"] for row in sequences])
        last = [max(np.flatnonzero(np.array(row["input_ids"]) != pad_id), default=0) for row in sequences]
        return RewardBatch(
            **batch,
            positions=torch.tensor(places[lengths.cumsum() - lengths + last]),
            margins=torch.tensor([row.get("score") or 0.0 for row in sequences[::2]]),
            is_real=torch.tensor([set(row["labels"]) != {IGNORED} for row in sequences[::2]]),
        )


@dataclass(frozen=True)
class BradleyTerry(Objective[RewardBatch]):
    """The Bradley-Terry loss, which pushes the chosen sequence's reward above the rejected sequence's reward.

    `centring` is the weight of a penalty that pulls each pair's mean reward towards zero.
    """

    centring: float

    def outputs(self, model: LoadedModel, engine: nn.Module, batch: RewardBatch) -> Tensor:
        scores = model.token_scores(engine, batch)[1].to(model.device, torch.float32)
        positions = batch["positions"].to(model.device)
        own = scores.flatten().index_select(0, positions.clamp(min=0)).where(positions != ELSEWHERE, 0)
        return model.over_all_tokens(batch, own)

    def loss(self, model: LoadedModel, engine: nn.Module, batch: RewardBatch, *, training: bool) -> Loss:
        rewards = self.outputs(model, engine, batch).view(-1, 2)
        losses = -logsigmoid(rewards[:, 0] - rewards[:, 1] - batch["margins"].to(model.device))
        losses = losses + self.centring * rewards.sum(dim=1).square()
        return summed(losses, reward_metrics(rewards), batch["is_real"].to(model.device))


class RewardPredictor(Predictor):
    """Predicts both rewards of a pair, or the reward of a single sequence."""

    def predict(self, model: LoadedModel, rows: list[Row], synced_gpus: bool, beams: int | None = None) -> list[Any]:
        rewards = iter(self.outputs(model, rows).tolist())
        return [[next(rewards), next(rewards)] if row["branches"] else next(rewards) for row in rows]


class Reward(Task[RewardBatch]):
    """The task that trains a reward model: a decoder that outputs one score per sequence, at the last token."""

    name = "reward"
    flags_class = RewardFlags
    head = Head.CLASSIFIER
    is_causal = can_pack = is_deterministic = trains_reward_model = True
    sequences_per_row = 2
    usual_learning_rate = 1e-4
    loss_metrics = REWARD_METRICS

    @classmethod
    def build(cls, source: ModelSource, settings: Settings, training: Source | None) -> Self:
        encoder, flags = RewardEncoder(source, settings), RewardFlags.of(settings)
        collator, objective = RewardCollator(DecoderCollator(encoder)), BradleyTerry(flags.center_rewards_coefficient)
        return cls(encoder, collator, objective, RewardPredictor(collator, objective))
