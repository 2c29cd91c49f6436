"""Next-token prediction: on the whole of a plain text, and otherwise on the answers only."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ds_toolkit.batching.steps import Batch
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.task_flags import TaskFlags
from ds_toolkit.data.examples import IGNORED, Example, RowSchema, Tokens
from ds_toolkit.data.fields import Fields, by_plain_name
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.schemas.generative import has_sides
from ds_toolkit.data.schemas.preferences import verdict_column
from ds_toolkit.data.sequences import branches_of
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.attention.ulysses import ELSEWHERE
from ds_toolkit.tasks.balancing import BalancedStep, Routers, may_define_balancing_loss, require_balancing_loss
from ds_toolkit.tasks.base import NO_LIMIT, Loss, StepContext
from ds_toolkit.tasks.decoder import DecoderTask
from ds_toolkit.tasks.image_checks import verify_images
from ds_toolkit.tasks.language_model import LanguageModelFlags, LanguageModelTask, end_tokens
from ds_toolkit.tokenize.rendered import RENDERED
from ds_toolkit.tokenize.sequences import as_one_row
from ds_toolkit.utils.text import first_few

logger = logging.getLogger(__name__)


Integers = NDArray[np.int64]


def next_tokens(sequence: Row) -> list[int]:
    """The label to predict at each of a sequence's positions."""
    return [*sequence["labels"][1:], IGNORED][: sequence["source_size"]]


def learnt_here(places: Integers, wanted: Integers) -> NDArray[np.bool_]:
    """Which tokens have a target, and lie in this rank's part of the micro-batch."""
    return np.asarray((wanted != IGNORED) & (places != ELSEWHERE))


class DecoderFlags(LanguageModelFlags):
    accepts: ClassVar[tuple[str, ...]] = (
        *LanguageModelFlags.accepts,
        "apply_chat_template",
        "system_prompt",
        "chat_template_kwargs",
        "share_prefixes",
    )


class CausalLmFlags(DecoderFlags, task="causal_lm"):
    accepts = (
        *DecoderFlags.accepts,
        *("train_on_inputs", "packing", "dataset_text_field", "label_smoothing_factor", "router_aux_loss_coef"),
    )


class CausalLM(DecoderTask, LanguageModelTask):
    """Fine-tunes a decoder on texts, pairs or chats."""

    name = "causal_lm"
    head = Head.CAUSAL_LM
    splits_rows = takes_images = teaches_turns = True
    flags_class: ClassVar[type[TaskFlags]] = CausalLmFlags

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        super().__init__(source, settings)
        self._resolve_balancing()
        if settings.max_target_length:
            raise UserError("--max_target_length is for encoder-decoders. Here --max_length bounds the whole row.")
        self._share_positions()
        # Those of the chat template, once there are chats.
        self.stop_tokens: list[int] = []

    def _share_positions(self) -> None:
        """Divide the model's positions between a prompt and its answer."""
        limit = self.source.position_limit or NO_LIMIT
        if not self.settings.generation_max_length:
            self.max_new_tokens = min(self.max_new_tokens, limit // 2)
        self.max_prompt_length = min(limit - self.max_new_tokens, self.max_length)
        if self.max_prompt_length < 1:
            raise UserError(f"--generation_max_length takes all {limit} positions, and leaves no prompt. Lower it.")
        # Unless a flag asks for that room, a prompt is not cut for its answer's sake.
        is_room_asked = bool(self.settings.generation_max_length)
        self.longest_whole_prompt = self.max_prompt_length if is_room_asked else min(limit - 1, self.max_length)

    def make_room_for_answers(self, longest: int) -> None:
        super().make_room_for_answers(longest)
        self._share_positions()

    def limit_rows_to(self, positions: int) -> None:
        """Keep rows within the positions of a second model that reads them."""
        self.max_length = min(self.max_length, positions)
        self._share_positions()

    def room_after(self, prompt_length: int) -> int:
        return (self.source.position_limit or NO_LIMIT) - prompt_length

    def _resolve_balancing(self) -> None:
        """Take over the balancing loss that the config turns on, which the model would compute for each micro-batch."""
        config = self.source.config.get_text_config()
        if getattr(config, "output_router_logits", False):
            config.output_router_logits, self.source = False, replace(self.source, outputs_router_logits=True)
            if "router_aux_loss_coef" not in self.flags_class.accepts:
                logger.info(f"The config's balancing loss is for supervised training, and is off in {self.name}.")
            elif self.settings.router_aux_loss_coef is None and may_define_balancing_loss(self.source):
                self.settings = replace(
                    self.settings, router_aux_loss_coef=getattr(config, "router_aux_loss_coef", None)
                )
        if self.settings.router_aux_loss_coef:
            require_balancing_loss(self.source)

    @property
    def balances(self) -> bool:
        return bool(self.settings.router_aux_loss_coef) and self.settings.do_train is not False

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        shape, columns = super().recognise(fields, source, split), by_plain_name(fields)
        if split == "train" and has_sides(columns):
            logger.info(f"The rejected answers of {source} are not read. To learn from its pairs, add --task dpo.")
        elif split == "train" and verdict_column(columns):
            logger.info(
                f"Every row of {source} is learnt, whatever its label. To learn what to avoid from those that are "
                "false, add --task kto."
            )
        return self.adopt(shape)

    def adopt(self, shape: RowSchema) -> RowSchema:
        """Prepare for rows of this shape. Chats need a template, and the model must stop where their turns end."""
        self.ensure_template(shape)
        if shape.is_chat:
            self._stop_where_turns_end()
        return shape

    def _stop_where_turns_end(self) -> None:
        if not self.stop_tokens:
            self.stop_tokens = self.sequences.chats.stop_tokens()
            if hasattr(self, "model"):
                self.adapt_generation(self.model.generation_config)

    def review(self, rows: Rows, split: str) -> None:
        super().review(rows, split)
        if RENDERED in rows.remarks():
            self._stop_where_turns_end()
        settings = self.settings
        if split != "train" and settings.do_train:
            return
        plain = [part for part in rows.each_source if not part.schema.is_chat]
        pairs = [part.source.name for part in plain if part.schema.is_pair]
        if plain and settings.applies_chat_template and settings.given & {"apply_chat_template", "system_prompt"}:
            names = first_few([part.source.name for part in plain], 3)
            logger.info(f"{names} has no questions to make a chat of, and is taken as it stands.")
        elif pairs and settings.system_prompt and "system_prompt" in settings.given:
            logger.info(f"--system_prompt is for chats, and --apply_chat_template is off for {first_few(pairs, 3)}.")
        texts = [part.source for part in plain if part.schema.description == "text" and not settings.document_per]
        if names := first_few([each.name for each in texts if ".txt" in Path(each.files[0].name).suffixes], 3):
            logger.info(f"Each line of {names} is a row. For longer ones, add --document_per paragraph or file.")

    def show(self, row: Row) -> str:
        whole, *earlier = branches_of(row)
        return "\n\nand\n\n".join(map(self.show_sequence, [*earlier, whole]))

    def encode(self, example: Example) -> Row:
        return self.sequences.cut(self.sequences.of(example)[-1], self.max_length)

    def encode_all(self, example: Example) -> list[Row]:
        sequences, piece = self.sequences.of(example), self._piece_length(example)
        if piece and any(len(each.encoded.tokens) > piece for each in sequences):
            return [row for each in sequences for row in self.sequences.split(each, piece)]
        return [as_one_row([self.sequences.cut(each, self.max_length) for each in sequences])]

    def _piece_length(self, example: Example) -> int | None:
        """The length of the pieces in which a longer example is learnt, or None if it stays in one."""
        if self.settings.long_rows not in (None, "split"):
            return None
        if self.sequences.is_document(example):
            return self.usual_length
        is_tokenised_document = isinstance(example, Tokens) and example.labels is None
        return self.max_length if is_tokenised_document or self.settings.long_rows == "split" else None

    def collate(self, rows: list[Row]) -> Batch:
        return self.collate_plain(self.with_an_image(rows))

    def collate_plain(self, rows: list[Row]) -> Batch:
        sequences = [branch for row in rows for branch in branches_of(row)]
        batch, places = self.laid_out(sequences or [self.idle_row()])
        wanted = np.concatenate([*map(next_tokens, sequences or [self.idle_row()])])
        distinct, _, counts = self.distinct_targets(places, wanted)
        batch |= distinct | ({"counts": torch.tensor(counts)} if (counts > 1).any() else {})
        if self.balances:
            rows_through = np.bincount(places, minlength=batch["inputs"]["input_ids"].numel())
            batch["token_weights"] = torch.tensor(rows_through) * bool(rows)
        return batch

    def distinct_targets(self, places: Integers, wanted: Integers) -> tuple[Batch, Integers, Integers]:
        """Each place with each of its targets once; which of these each learnt token is; and how many each is.

        Tokens that another rank has are left out.
        """
        both = (places * self.vocabulary + wanted)[learnt_here(places, wanted)]
        pairs, picks, counts = np.unique(both, return_inverse=True, return_counts=True)
        positions, targets = map(torch.tensor, np.divmod(pairs, self.vocabulary))
        return {"positions": positions, "targets": targets}, picks, counts

    def prepare_step(self, batches: list[Batch], context: StepContext) -> list[Batch]:
        if not (coefficient := self.settings.router_aux_loss_coef):
            return super().prepare_step(batches, context)
        step = BalancedStep(self.routers, coefficient, context.world, batches)
        step.count_later(partial(self.compute_loss, self.model, training=True), context.forward_only())
        return [batch | {"balanced": partial(step.loss, number=number)} for number, batch in enumerate(batches)]

    def compute_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Loss:
        plain = partial(super().compute_loss, caller, training=training)
        loss: Loss = batch["balanced"](plain, batch) if "balanced" in batch else plain(batch)
        return loss

    def facts(self) -> dict[str, str]:
        weight = f"the routers' loss over each step, with a weight of {self.settings.router_aux_loss_coef}"
        return super().facts() | ({"balancing": weight} if self.balances else {})

    def verify(self, model: Any, device: torch.device) -> None:
        super().verify(model, device)
        self.require_causal()
        if self.balances:
            self.routers = Routers(model)
            self.routers.verify(self.model_inputs({"inputs": self.padded_inputs([*self._probes()[1:]])}))
        self.verify_layouts()
        if self.images:
            verify_images(self)

    def token_outputs(self, inputs: dict[str, Tensor]) -> Tensor:
        logits: Tensor = self.model(**self.model_inputs({"inputs": inputs})).logits[0].float()
        return logits

    def adapt_generation(self, config: Any) -> None:
        ends = end_tokens(config)
        learnt = dict.fromkeys([*self.stop_tokens, getattr(self.source.tokenizer, "eos_token_id", None)])
        if missing := [token for token in learnt if token is not None and token not in ends]:
            config.eos_token_id = [*missing, *ends]
