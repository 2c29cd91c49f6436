"""Next-token prediction: on the whole of a plain text, and otherwise on the answers only."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import IGNORED, Example, Shape, Tokens
from ds_toolkit.data.fields import Fields, by_plain_name
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.sequences import branches_of
from ds_toolkit.data.steps import Batch
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.noise import draws_noise
from ds_toolkit.models.packing import lay_out, rows_of, sharing_obstacle
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.balancing import BalancedStep, Routers, may_define_balancing_loss, require_balancing_loss
from ds_toolkit.tasks.base import Loss, Obstacles
from ds_toolkit.tasks.chat_template import PLAIN_TEMPLATE
from ds_toolkit.tasks.first_release import released_shape
from ds_toolkit.tasks.language_model import LanguageModelTask
from ds_toolkit.tasks.sequences import SequenceEncoder, as_one_row
from ds_toolkit.tasks.text import LEARNT, padded
from ds_toolkit.utils.text import first_few

logger = logging.getLogger(__name__)

_NOT_PACKED = "rows are not packed"


class CausalLM(LanguageModelTask):
    """Fine-tunes a decoder on texts, pairs or chats."""

    name = "causal_lm"
    head = Head.CAUSAL_LM
    can_share = splits_rows = True
    own_flags = (
        *LanguageModelTask.own_flags,
        *("apply_chat_template", "system_prompt", "chat_template_kwargs", "train_on_inputs", "packing"),
        *("share_prefixes", "router_aux_loss_coef"),
    )

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        super().__init__(source, settings)
        self._settle_balancing()
        if settings.max_target_length:
            raise UserError("--max_target_length is for encoder-decoders. Here --max_length bounds the whole row.")
        # Prompt and answer share the positions.
        limit = source.position_limit
        if limit and not settings.generation_max_length:
            self.max_new_tokens = min(self.max_new_tokens, limit // 2)
        self.max_prompt_length = limit - self.max_new_tokens if limit else self.max_length
        if self.max_prompt_length < 1:
            raise UserError(f"--generation_max_length takes all {limit} positions, and leaves no prompt. Lower it.")
        self.obstacles["shared_prefixes"] = _NOT_PACKED
        self.sequences = SequenceEncoder(self)
        # Those of the chat template, once there are chats.
        self.stop_tokens: list[int] = []

    def _settle_balancing(self) -> None:
        """Take over the balancing loss that the config turns on, which the model would compute for each micro-batch."""
        config = self.source.config.get_text_config()
        if getattr(config, "output_router_logits", False):
            config.output_router_logits, self.source = False, replace(self.source, outputs_router_logits=True)
            if self.settings.router_aux_loss_coef is None and may_define_balancing_loss(self.source):
                self.settings = replace(
                    self.settings, router_aux_loss_coef=getattr(config, "router_aux_loss_coef", None)
                )
        if self.settings.router_aux_loss_coef:
            require_balancing_loss(self.source)

    @property
    def balances(self) -> bool:
        return bool(self.settings.router_aux_loss_coef) and self.settings.do_train is not False

    def recognise(self, fields: Fields, source: str, split: str) -> Shape:
        shape = super().recognise(fields, source, split)
        # Prompting through a template that the model has never seen would be a mistake.
        may_make_up = self.settings.do_train or not shape.is_pair
        if shape.is_chat and not self.tokenizer.chat_template and may_make_up:
            self.tokenizer.chat_template = PLAIN_TEMPLATE
            logger.info(
                'The tokenizer has no chat template, so turns are headed "User:" and "Assistant:". The saved model '
                "keeps that template; give another with --chat_template."
            )
        if shape.is_chat and not self.stop_tokens:
            self.stop_tokens = self.sequences.chats.stop_tokens()
            if hasattr(self, "model"):
                self.adapt_generation(self.model.generation_config)
        if split == "train" and str(by_plain_name(fields).get("label")).lower() in ("true", "false"):
            logger.info(f"Every row of {source} is learnt, whatever its label. Remove those that are bad examples.")
        return released_shape(shape) if shape.is_chat and self.chat_encoding == 1 else shape

    def review(self, rows: Rows, split: str) -> None:
        super().review(rows, split)
        settings = self.settings
        if split != "train" and settings.do_train:
            return
        plain = [part for part in rows.each_source if not part.shape.is_chat]
        pairs = [part.source.name for part in plain if part.shape.is_pair]
        is_undecided = settings.apply_chat_template is None and not self.stored_format.asks
        if pairs and is_undecided and self.tokenizer.chat_template:
            logger.info(
                f"The model has a chat template, and {first_few(pairs, 3)} is not put through it. To prompt it as an "
                "assistant, add --apply_chat_template."
            )
        if plain and settings.applies_chat_template and settings.given & {"apply_chat_template", "system_prompt"}:
            names = first_few([part.source.name for part in plain], 3)
            logger.info(f"{names} has no questions to make a chat of, and is taken as it stands.")
        elif pairs and settings.system_prompt and "system_prompt" in settings.given:
            logger.info(f"--system_prompt is for chats, and --apply_chat_template is off for {first_few(pairs, 3)}.")
        texts = [part.source for part in plain if part.shape.description == "text" and not settings.document_per]
        if names := first_few([each.name for each in texts if ".txt" in Path(each.files[0].name).suffixes], 3):
            logger.info(f"Each line of {names} is a row. For longer ones, add --document_per paragraph or file.")

    def show(self, row: Row) -> str:
        whole, *earlier = branches_of(row)
        return "\n\nand\n\n".join(map(self._show_sequence, [*earlier, whole]))

    def _show_sequence(self, row: Row) -> str:
        tokens = zip(row["input_ids"], [IGNORED, *row["labels"][1:]], strict=False)
        runs = groupby(tokens, lambda pair: pair[1] != IGNORED)
        return "".join(
            (LEARNT if is_learnt else "{}").format(self.spell([t for t, _ in run])) for is_learnt, run in runs
        )

    def encode(self, example: Example) -> Row:
        return self.sequences.cut(self.sequences.of(example)[-1], self.max_length)

    def encode_all(self, example: Example) -> list[Row]:
        sequences, limit = self.sequences.of(example), self.max_length
        if self.settings.long_rows == "split" and any(len(each.encoded.tokens) > limit for each in sequences):
            return [row for each in sequences for row in self.sequences.split(each, limit)]
        return [as_one_row([self.sequences.cut(each, limit) for each in sequences])]

    def collate(self, rows: list[Row]) -> Batch:
        rows = [branch for row in rows for branch in branches_of(row)]
        tokens = [row["input_ids"] for row in rows] or [[self.pad_id] * 2]
        wanted = [[*row["labels"][1:], IGNORED][: row["source_size"]] for row in rows] or [[IGNORED] * 2]
        if self.packs:
            inputs, pack, places = lay_out(tokens, [row.get("shared", 0) for row in rows] or [0])
            batch: Batch = {"inputs": inputs, "pack": pack, **self._distinct(places, np.concatenate(wanted))}
        else:
            batch = self.batch(self.padded_inputs(tokens), padded(wanted, IGNORED))
        if self.balances:
            rows_through = torch.tensor(np.bincount(places)) if self.packs else batch["inputs"]["attention_mask"]
            batch["token_weights"] = rows_through.flatten() * bool(rows)
        return batch

    def prepare_step(
        self, batches: list[Batch], world: World, forward_only: Callable[[], AbstractContextManager[None]]
    ) -> list[Batch]:
        if not (coefficient := self.settings.router_aux_loss_coef):
            return batches
        step = BalancedStep(self.routers, coefficient, world, batches)
        step.count_later(partial(self.compute_loss, self.model, training=True), forward_only())
        return [batch | {"balanced": partial(step.loss, number=number)} for number, batch in enumerate(batches)]

    def compute_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Loss:
        plain = partial(super().compute_loss, caller, training=training)
        loss: Loss = batch["balanced"](plain, batch) if "balanced" in batch else plain(batch)
        return loss

    def facts(self) -> dict[str, str]:
        weight = f"the routers' loss over each step, with a weight of {self.settings.router_aux_loss_coef}"
        return super().facts() | ({"balancing": weight} if self.balances else {})

    def _distinct(self, places: NDArray[np.int64], wanted: NDArray[np.int64]) -> dict[str, Tensor]:
        """Each place in a pack with each of its targets once, and for how many rows they count."""
        pairs, counts = np.unique((places * self.vocabulary + wanted)[wanted != IGNORED], return_counts=True)
        found = dict(zip(("positions", "targets"), np.divmod(pairs, self.vocabulary), strict=True))
        found |= {"counts": counts} if (counts > 1).any() else {}
        return {name: torch.tensor(values) for name, values in found.items()}

    def probe_row(self, length: int) -> Row:
        tokens = self.probe_tokens(length, seed=length)
        return self.encode(Tokens(tokens, [IGNORED, IGNORED, *tokens[2:]]))

    def verify(self, model: Any, device: torch.device) -> None:
        super().verify(model, device)
        _, other, second = self._probes()
        alone = self._logits({"input_ids": torch.tensor([second])})
        changed = self._logits({"input_ids": torch.tensor([second[:3] + other[:2]])})
        if self._differ(alone[:3], changed[:3], coarse_tolerance=1e-2):
            raise UserError("This model sees later tokens, so it cannot learn to predict them. Use a decoder model.")
        if self.balances:
            self.routers = Routers(model)
            self.routers.verify(
                self.model_inputs({"inputs": self.padded_inputs([other, second])}), self.tolerance(2e-2)
            )

        self.verify_packing()
        if self.packs:
            self.obstacles["shared_prefixes"] = self._sharing_fault()
            if device.type == "cuda" and (slower := self.fast_paths()["packed_attention"]):
                logger.info(f"Attention runs without the variable-length kernel: {slower}.")
        if self.settings.share_prefixes and (obstacle := self.obstacles["shared_prefixes"]):
            logger.info(f"No prefixes are shared: {obstacle}.")

    def _packing_fault(self) -> str | None:
        first, other, second = self._probes()
        alone = self._logits({"input_ids": torch.tensor([second])})
        packed, repacked = (self._logits_of_last([lead, second], [0, 0]) for lead in (first, other))
        return self._fault_among(packed, repacked, alone)

    def _probes(self) -> tuple[list[int], list[int], list[int]]:
        return self.probe_tokens(6, seed=1), self.probe_tokens(6, seed=2), self.probe_tokens(5, seed=3)

    def _sharing_fault(self) -> str | None:
        if self.settings.share_prefixes is False:
            return "--share_prefixes is off"
        if obstacle := sharing_obstacle(self.model):
            return obstacle
        # A layer that starts afresh where positions do would keep packed rows apart, and still run on into a branch.
        first, other, second = self._probes()
        row = first[:3] + second
        branch, beside_other = (self._logits_of_last([first[:3] + rest, row], [0, 3]) for rest in (first, other))
        alone = self._logits({"input_ids": torch.tensor([row])})
        if self._differ(branch, beside_other, coarse_tolerance=1e-2) or self._differ(branch, alone, 5e-2):
            return "a row would not get its own result after a shared prefix"
        return None

    def _logits_of_last(self, rows: list[list[int]], shared: list[int]) -> Tensor:
        inputs, pack, places = lay_out(rows, shared)
        with rows_of(self.model, pack, self.attention_obstacles):
            return self._logits(inputs)[places[-len(rows[-1]) :].tolist()]

    def _logits(self, inputs: dict[str, Tensor]) -> Tensor:
        logits: Tensor = self.model(**self.model_inputs({"inputs": inputs})).logits[0].float()
        return logits

    def draws_noise(self) -> bool:
        if self.obstacles["shared_prefixes"] or self.settings.share_prefixes:
            return False
        batch = self.collate([self.probe_row(4)])
        return draws_noise(self.model, lambda: self.compute_loss(self.model, batch, training=False))

    def shares(self, training: bool) -> bool:
        return self.packs and not self.obstacles["shared_prefixes"] and not (training and self.is_noisy)

    def fast_paths(self) -> Obstacles:
        obstacle = self.obstacles["shared_prefixes"] if self.packs else _NOT_PACKED
        noise = "rows would share their dropout or other noise" if self.is_noisy else None
        return super().fast_paths() | {"shared_prefixes": obstacle or noise}

    def adapt_generation(self, config: Any) -> None:
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        learnt = dict.fromkeys([*self.stop_tokens, getattr(self.source.tokenizer, "eos_token_id", None)])
        if missing := [token for token in learnt if token is not None and token not in ends]:
            config.eos_token_id = [*missing, *(token for token in ends if token is not None)]
