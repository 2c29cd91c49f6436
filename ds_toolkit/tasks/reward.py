"""A reward model: a decoder with one output, trained on pairs with the Bradley-Terry loss."""

import copy
import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, softplus

from ds_toolkit.batching.steps import Batch
from ds_toolkit.config.facts import CHECKED, flag
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.task_flags import TaskFlags
from ds_toolkit.data.examples import IGNORED, Chat, Example, Preference, RowSchema
from ds_toolkit.data.fields import Fields, by_plain_name
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row
from ds_toolkit.data.schemas.generative import has_sides, recognise
from ds_toolkit.data.schemas.preferences import pair_shape
from ds_toolkit.data.sequences import branches_of
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import REWARD_LABEL, Head
from ds_toolkit.models.load.build import base_model
from ds_toolkit.models.load.new_layers import label_layer
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.attention.ulysses import ELSEWHERE
from ds_toolkit.tasks.base import Loss
from ds_toolkit.tasks.decoder import DecoderTask
from ds_toolkit.tasks.preference import REWARD_METRICS, reward_metrics, summed
from ds_toolkit.tokenize.chat import Encoded
from ds_toolkit.tokenize.delimiters import SPELT
from ds_toolkit.tokenize.pairs import judged_row, show_pair, why_alike
from ds_toolkit.tokenize.rendered import RENDERED

logger = logging.getLogger(__name__)

_USE_A_DECODER = "Use a decoder, such as the model whose answers it is to score."


class RewardFlags(TaskFlags, task="reward"):
    accepts = ("chat_template", "apply_chat_template", "system_prompt", "chat_template_kwargs", "share_prefixes")

    center_rewards_coefficient: float = flag(
        0.0, "the weight of a penalty that pulls each pair's mean reward towards zero", CHECKED, at_least=0
    )


class Reward(DecoderTask):
    """Scores a whole sequence at its last token, as transformers' sequence classifier does."""

    name = "reward"
    head = Head.CLASSIFIER
    sequences_per_row = 2
    is_deterministic = True
    usual_learning_rate = 1e-4
    loss_metrics = REWARD_METRICS
    flags_class = RewardFlags

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        super().__init__(source, settings)
        replaces_head = source.head is self.head and source.config.num_labels != 1
        if settings.do_train is False and (replaces_head or source.head is not self.head):
            raise UserError("This model has no trained reward head. Train one first, with --train_file.")
        if replaces_head:
            logger.info(f"The model's head has {source.config.num_labels} outputs, so it is replaced.")
        config: Any = copy.deepcopy(source.config)
        config.problem_type, config.id2label, config.label2id = "regression", {0: REWARD_LABEL}, {REWARD_LABEL: 0}
        self.source = replace(self.source, config=self.with_pad_token(config), replaces_head=replaces_head)

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        is_single = split == "test" and not has_sides(by_plain_name(fields))
        settings = self.naming_prompt(fields)
        shape = recognise(fields, settings, source, True) if is_single else pair_shape(fields, settings, source)
        self.ensure_template(shape)
        return shape

    def encode(self, example: Example) -> Row:
        if not isinstance(example, Preference):
            return judged_row(self, [self._whole(example)], self.max_length) | {"items": 0}
        sides = [self._whole(example.chosen), self._whole(example.rejected)]
        row = judged_row(self, sides, self.max_length)
        return row | {"score": example.margin, "reference": None, "learnt": row["items"]}

    def _whole(self, example: Example) -> Encoded:
        """An example's tokens as a user of the model will make them. All count as learnt, since all are judged."""
        if isinstance(example, Chat):
            example = replace(example, first_learnt=len(example.messages))
        encoded = self.sequences.of(example)[-1].encoded
        remark = encoded.remark if encoded.remark in (RENDERED, SPELT) else None
        return encoded._replace(labels=encoded.tokens, answers=encoded.tokens, remark=remark)

    def show(self, row: Row) -> str:
        return show_pair(self, row | {"labels": [IGNORED] * len(row["labels"])})

    def why_unlearnt(self, is_cut: bool) -> str:
        return why_alike(self.max_length, is_cut)

    def collate(self, rows: list[Row]) -> Batch:
        sequences = [branch for row in rows for branch in branches_of(row)] or [self.idle_row()] * 2
        batch, places = self.laid_out(sequences)
        lengths = np.array([each["source_size"] for each in sequences])
        read = [max(np.flatnonzero(np.array(each["input_ids"]) != self.pad_id), default=0) for each in sequences]
        return batch | {
            "positions": torch.tensor(places[lengths.cumsum() - lengths + read]),
            "margins": torch.tensor([each.get("score") or 0.0 for each in sequences[::2]]),
            "weights": torch.tensor([set(each["labels"]) != {IGNORED} for each in sequences[::2]]),
        }

    def _through_head(self, caller: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """The head's input and output at every position. The model itself would keep only those of one."""
        model, seen = base_model(self.model), list[tuple[Tensor, Tensor]]()
        head = model.get_submodule(label_layer(model).partition(".")[0])
        with (
            self.attending(batch),
            head.register_forward_hook(lambda _head, inputs, output: seen.append((inputs[0], output))),
            self.model.register_forward_hook(lambda *_: seen[0][1], prepend=True),
        ):
            scores: Tensor = caller(**self.model_inputs(batch))
        return seen[0][0], scores

    def _rewards(self, caller: nn.Module, batch: Batch) -> Tensor:
        scores = self._through_head(caller, batch)[1].to(self.device, torch.float32)
        positions = batch["positions"].to(self.device)
        own = scores.flatten().index_select(0, positions.clamp(min=0)).where(positions != ELSEWHERE, 0)
        return self.over_all_tokens(batch, own)

    def token_outputs(self, inputs: dict[str, Tensor]) -> Tensor:
        return self._through_head(self.model, {"inputs": inputs})[0][0].float()

    def plain_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Loss:
        return Loss(softplus(self._rewards(caller, batch)).sum())

    def compute_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Loss:
        rewards = self._rewards(caller, batch).view(-1, 2)
        losses = -logsigmoid(rewards[:, 0] - rewards[:, 1] - batch["margins"].to(self.device))
        losses = losses + RewardFlags.of(self.settings).center_rewards_coefficient * rewards.sum(dim=1).square()
        return summed(losses, reward_metrics(rewards), batch["weights"].to(self.device))

    def verify(self, model: Any, device: torch.device) -> None:
        self.packs = False
        super().verify(model, device)
        rows = [self.probe_row(7), self.probe_row(4)]
        if self._through_head(model, self.collate(rows))[1].shape != (2, 7, 1):
            raise UserError(f"This model's classifier does not score each token. {_USE_A_DECODER}")
        self.require_causal()
        self.require_rows_apart(
            rows,
            together=lambda rows: self._rewards(model, self.collate(rows)),
            alone=lambda row: model(**self.model_inputs(self.collate([row]))).logits.flatten().to(device),
        )
        self.verify_layouts()

    def predict(self, rows: list[Row], *, synced_gpus: bool, beams: int | None = None) -> list[Any]:
        rewards = iter(self._rewards(self.model, self.collate(rows)).tolist())
        return [[next(rewards), next(rewards)] if row["branches"] else next(rewards) for row in rows]
