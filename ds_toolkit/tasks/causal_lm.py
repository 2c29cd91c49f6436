"""Next-token prediction: on the whole of a plain text, and otherwise on the answers only."""

import logging
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import IGNORED, Chat, Example, Pair, Shape, Text, Tokens
from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row
from ds_toolkit.data.shapes import CHAT
from ds_toolkit.data.steps import Batch
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.packing import disable_packing, enable_packing, known_lack, packed_inputs, rows_of
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.chat import PLAIN_TEMPLATE, encode_chat
from ds_toolkit.tasks.language_model import LanguageModelTask
from ds_toolkit.tasks.text import LEARNT, padded

logger = logging.getLogger(__name__)


class CausalLM(LanguageModelTask):
    """Fine-tunes a decoder on texts, pairs or chats."""

    name = "causal_lm"
    head = Head.CAUSAL_LM
    can_pack = True

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        super().__init__(source, settings)
        if settings.max_target_length:
            raise UserError("--max_target_length is for encoder-decoders. Here --max_length bounds the whole row.")
        # Prompt and answer share the positions.
        limit = source.position_limit
        if limit and not settings.generation_max_length:
            self.max_new_tokens = min(self.max_new_tokens, limit // 2)
        self.max_prompt_length = limit - self.max_new_tokens if limit else self.max_length
        if self.max_prompt_length < 1:
            raise UserError(f"--generation_max_length takes all {limit} positions, and leaves no prompt. Lower it.")

    def recognise(self, fields: Fields, source: str, split: str) -> Shape:
        shape = super().recognise(fields, source, split)
        if shape.description.startswith(CHAT) and not self.tokenizer.chat_template:
            self.tokenizer.chat_template = PLAIN_TEMPLATE
            logger.info(
                'The tokenizer has no chat template, so turns are headed "User:" and "Assistant:". The saved model '
                "keeps that template; give another with --chat_template."
            )
        if split == "train" and str(by_plain_name(fields).get("label")).lower() in ("true", "false"):
            logger.info(f"Every row of {source} is learnt, whatever its label. Remove those that are bad examples.")
        return shape

    def show(self, row: Row) -> str:
        tokens = zip(row["input_ids"], [IGNORED, *row["labels"][1:]], strict=True)
        runs = groupby(tokens, lambda pair: pair[1] != IGNORED)
        return "".join(
            (LEARNT if is_learnt else "{}").format(self.spell([t for t, _ in run])) for is_learnt, run in runs
        )

    def encode(self, example: Example) -> Row:
        tokens, labels = self._tokens_and_labels(example)
        self.check_vocabulary(tokens, labels)
        if not tokens:
            raise BadRowError("it has no tokens. Remove the row")
        # Generation starts where the last answer does; where nothing follows, it continues the whole row.
        last = max((at for at, label in enumerate(labels) if label != IGNORED), default=len(tokens))
        start = max((at for at in range(last) if labels[at] == IGNORED), default=0) + 1
        is_open = last == len(tokens) or (isinstance(example, Chat) and example.messages[-1]["role"] != "assistant")
        kept = min(len(tokens), self.max_length)
        return Row(
            input_ids=tokens[:kept],
            labels=labels[:kept],
            source_size=kept,
            target_size=0,
            # Nothing predicts the first token.
            items=sum(label != IGNORED for label in labels[1:kept]),
            prompt_size=kept if is_open else min(start, kept),
            reference=None if is_open else self.decode(labels[start:]).strip(),
            is_cut=kept < len(tokens),
        )

    def _tokens_and_labels(self, example: Example) -> tuple[list[int], list[int]]:
        match example:
            case Tokens(tokens, labels):
                if labels is not None and len(labels) != len(tokens):
                    raise BadRowError(f"{len(labels)} labels for {len(tokens)} input_ids. Give one label per token")
                return example.unmasked(tokens), example.unmasked(labels or tokens)
            case Chat():
                return encode_chat(self.tokenizer, example)
            case Text(text):
                tokens = self._opening(text) + self._end()
                return tokens, tokens if text.strip() else [IGNORED] * len(tokens)
            case Pair(source, target, is_prompt):
                # Tokenised apart, so that the prompt has the tokens that it will have when it stands alone.
                prompt = self._opening(source if is_prompt or source[-1:].isspace() else source + "\n")
                answer = [] if target is None else self._plain(target) + self._end()
                return prompt + answer, [IGNORED] * len(prompt) + answer
        raise TypeError(example)

    def _plain(self, text: str) -> list[int]:
        tokens: list[int] = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return tokens[:-1] if tokens[-1:] == self._end() else tokens

    def _opening(self, text: str) -> list[int]:
        """Tokenise a row's start: with the tokenizer's start token, if it has one, and without its end token."""
        tokens: list[int] = self.tokenizer(self.settings.source_prefix + text, verbose=False)["input_ids"]
        return tokens[:-1] if tokens[-1:] == self._end() and (text or len(tokens) > 1) else tokens

    def _end(self) -> list[int]:
        if self.tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no end token, so the model cannot learn to stop. Set its eos_token.")
        return [self.tokenizer.eos_token_id]

    def collate(self, rows: list[Row]) -> Batch:
        tokens = [row["input_ids"] for row in rows] or [[self.pad_id] * 2]
        wanted = [[*row["labels"][1:], IGNORED] for row in rows] or [[IGNORED] * 2]
        if self.packs:
            flat = torch.tensor([label for row in wanted for label in row])
            return self.batch(packed_inputs(tokens), flat, row_lengths=[len(row) for row in tokens])
        return self.batch(self.padded_inputs(tokens), padded(wanted, IGNORED))

    def probe_row(self, length: int) -> Row:
        tokens = self.probe_tokens(length, seed=length)
        return self.encode(Tokens(tokens, [IGNORED, IGNORED, *tokens[2:]]))

    def verify(self, model: Any, device: torch.device) -> None:
        self.packs = False
        super().verify(model, device)
        first, other, second = self.probe_tokens(6, seed=1), self.probe_tokens(6, seed=2), self.probe_tokens(5, seed=3)
        alone = self._logits({"input_ids": torch.tensor([second])})
        changed = self._logits({"input_ids": torch.tensor([second[:3] + other[:2]])})
        if self._differ(alone[:3], changed[:3], coarse_tolerance=1e-2):
            raise UserError("This model sees later tokens, so it cannot learn to predict them. Use a decoder model.")

        obstacle = enable_packing(model) or self._packing_fault(first, other, second, alone)
        self.packs, self.obstacles["packed_rows"] = obstacle is None, obstacle
        if obstacle:
            disable_packing(model)
            logger.info(f"Rows are length-sorted and padded, not packed: {obstacle}.")
        elif device.type == "cuda" and (slower := self.fast_paths()["packed_attention"]):
            logger.info(f"Attention runs without the variable-length kernel: {slower}.")

    def _packing_fault(self, first: list[int], other: list[int], second: list[int], alone: Tensor) -> str | None:
        try:
            with rows_of(self.model, [len(first), len(second)], self.attention_obstacles):
                packed, repacked = (self._logits(packed_inputs([lead, second]))[len(lead) :] for lead in (first, other))
        except Exception as error:
            if lack := known_lack(error):
                return lack
            raise
        if self._differ(packed, repacked, coarse_tolerance=1e-2):
            return "packed rows would see each other"
        # Other shapes run other kernels, so this comparison has more rounding in it than the one above.
        if self._differ(packed, alone, coarse_tolerance=5e-2):
            return "a packed row would not get its own positions"
        return None

    def _logits(self, inputs: dict[str, Tensor]) -> Tensor:
        logits: Tensor = self.model(**self.model_inputs({"inputs": inputs})).logits[0].float()
        return logits

    def _differ(self, first: Tensor, second: Tensor, coarse_tolerance: float) -> bool:
        tolerance = coarse_tolerance if self.is_rounded_coarsely else 1e-4
        return not (first - second).norm() <= tolerance * second.norm()

    def adapt_generation(self, config: Any) -> None:
        learnt = getattr(self.source.tokenizer, "eos_token_id", None)
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        if learnt is not None and learnt not in ends:
            config.eos_token_id = [learnt, *(token for token in ends if token is not None)]
