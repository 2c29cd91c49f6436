"""Encoder-decoders: summarisation, translation, and any other text to text."""

import logging
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ds_toolkit.batching.steps import Batch
from ds_toolkit.checks.probe import Probe
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import IGNORED, Example, Pair, Tokens
from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.errors import UserError, suggestion
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.attention.paired_packing import PairedPack
from ds_toolkit.tasks.base import NO_LIMIT
from ds_toolkit.tasks.language_model import LanguageModelFlags, LanguageModelTask
from ds_toolkit.tasks.text import BLANK_ANSWER, LEARNT, padded
from ds_toolkit.tokenize.delimiters import SPELT, EndToken

logger = logging.getLogger(__name__)

# The length that T5 and most other encoder-decoders were trained on; their attention grows with its square.
_USUAL_MAX_LENGTH = 512


class Seq2SeqFlags(LanguageModelFlags, task="seq2seq"):
    accepts = (*LanguageModelFlags.accepts, "label_smoothing_factor", "dataset_text_field")


class Seq2Seq(LanguageModelTask):
    """Fine-tunes an encoder-decoder on sources and targets."""

    name = "seq2seq"
    flags_class = Seq2SeqFlags
    head = Head.SEQ2SEQ_LM
    generates_by_default = True

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        entries, name = getattr(source.config, "task_specific_params", None) or {}, settings.task_params
        if name and name not in entries:
            logger.info(
                f"The model has no entry {name!r} in task_specific_params, so --task_params gives no prefix."
                + suggestion(name, entries)
            )
        stored = entries.get(name) or {}
        super().__init__(
            source, settings.with_defaults({"source_prefix": stored["prefix"]}) if stored.get("prefix") else settings
        )
        if stored.get("prefix") and "source_prefix" not in settings.given:
            logger.info(f"The model's prefix for {settings.task_params} is {self.settings.source_prefix!r}.")
        settings = self.settings
        self.max_length = self.length_of("max_length", source.position_limit or _usual_length(source.tokenizer))
        self.max_target_length = self.length_of("max_target_length", NO_LIMIT)
        self.max_prompt_length = self.longest_whole_prompt = self.max_length
        # Multilingual tokenizers, such as mBART's, mark each text with its language.
        self.marks_languages = hasattr(source.tokenizer, "set_tgt_lang_special_tokens")
        if self.marks_languages and settings.source_lang and settings.target_lang:
            try:
                self.tokenizer.src_lang, self.tokenizer.tgt_lang = settings.source_lang, settings.target_lang
                is_known = all(
                    self.tokenizer.unk_token_id not in self._tokens("", side) for side in ("text", "text_target")
                )
            except KeyError:
                is_known = False
            if not is_known:
                raise UserError(
                    "The tokenizer does not know --source_lang or --target_lang. Use the model's own codes."
                )
        elif self.marks_languages and not getattr(source.tokenizer, "tgt_lang", None):
            raise UserError("This model's tokenizer marks languages. Give --source_lang and --target_lang.")

    def encode(self, example: Example) -> Row:
        match example:
            case Tokens(tokens, given):
                tokens, labels = example.unmasked(tokens), list(given or [])
                while labels and labels[-1] == IGNORED:
                    labels.pop()
                self.check_vocabulary(tokens, labels)
                reference = None if given is None else self.decode(labels)
                cut = len(tokens[self.max_length :]) + len(labels[self.max_target_length :])
                tokens, labels = tokens[: self.max_length], labels[: self.max_target_length]
            case Pair(_, reference):
                tokens, cut = self._source_tokens(example)
                labels = [] if reference is None else self._target_tokens(reference)
                if excess := len(labels[self.max_target_length :]):
                    # A target that is cut does not end. Where its language's code is due, nothing is learnt.
                    due = [IGNORED] if self._closing_language is not None else []
                    labels, cut = labels[: self.max_target_length - len(due)] + due, cut + excess + len(due)
            case _:
                raise UserError(
                    "An encoder-decoder needs a source and a target in each row. Name them with --source_column and "
                    "--target_column, or use a decoder model."
                )
        if not tokens:
            raise BadRowError("its source has no tokens. Remove the row")
        return Row(
            input_ids=tokens,
            labels=labels,
            source_size=len(tokens),
            target_size=max(1, len(labels)),
            items=sum(label != IGNORED for label in labels),
            prompt_size=len(tokens),
            reference=reference,
            tokens_cut=cut,
            remark=BLANK_ANSWER if labels and not str(reference).strip() else None,
        ) | ({"remark": SPELT} if isinstance(example, Pair) and self._end_token.is_inside(reference or "") else {})

    def _tokens(self, text: str, side: str) -> list[int]:
        tokens: list[int] = self.tokenizer(**{side: text}, verbose=False)["input_ids"]
        return tokens

    def _bare(self, text: str) -> str:
        """The text without a start or an end token of its own, since the tokenizer adds those."""
        added = self._added_to_source
        if self.tokenizer.bos_token_id in added:
            text = text.removeprefix(self.tokenizer.bos_token)
        return self._end_token.stripped_from(text) if self.tokenizer.eos_token_id in added else text

    @cached_property
    def _added_to_source(self) -> list[int]:
        return self._tokens("", "text")

    def _source_tokens(self, pair: Pair) -> tuple[list[int], int]:
        """A source's tokens, and how many were cut: from its end, or from its middle if its question comes last."""
        text = self.settings.source_prefix + self._bare(pair.source)
        encoding, cut = self.tokenise(self.max_length, text=text)
        if not (cut and pair.ends_in_question):
            return encoding["input_ids"], cut
        tokens, head = self._tokens(text, "text"), self.max_length // 2
        return tokens[:head] + tokens[head + cut :], cut

    def _target_tokens(self, target: str) -> list[int]:
        end, text = self.tokenizer.eos_token_id, self._end_token.stripped_from(self._bare(target))
        if self._end_token.is_inside(text):
            added = self._tokens("", "text_target")
            closing = added.index(end) if end in added else len(added)
            tokens = added[:closing] + self._end_token.tokens_as_text(text) + added[closing:]
        else:
            tokens = self._tokens(text, "text_target")
        return tokens if end is None or end in tokens[-2:] else [*tokens, end]

    @cached_property
    def _end_token(self) -> EndToken:
        return EndToken(self.tokenizer)

    @cached_property
    def _closing_language(self) -> int | None:
        """The language's code, where it closes a target and the model moves it to the front, as mBART does."""
        empty_target = self._tokens("", "text_target") if self.marks_languages else []
        return empty_target[-1] if empty_target and empty_target[0] == self.tokenizer.eos_token_id else None

    def past_positions(self, rows: Rows) -> NDArray[np.bool_]:
        is_full = rows.column("target_size") == self.max_target_length
        return np.asarray(is_full & (rows.column("tokens_cut") > 0) & (self.settings.max_target_length is None))

    def make_room_for_answers(self, longest: int) -> None:
        super().make_room_for_answers(min(longest, self.max_target_length))

    def longest_target(self) -> int:
        return self.max_target_length

    def show(self, row: Row) -> str:
        return f"{self.spell(row['input_ids'])}\n{LEARNT.format(self.spell(row['labels']))}"

    def collate_plain(self, rows: list[Row]) -> Batch:
        tokens = [row["input_ids"] for row in rows] or [[self.pad_id]]
        targets = [row["labels"] or [IGNORED] for row in rows] or [[IGNORED]]
        wanted = padded(targets, IGNORED)
        # mBART starts from a row's last real label, so a row without any needs a stand-in.
        shown = wanted.clone()
        shown[(wanted == IGNORED).all(dim=1), 0] = self.probe_tokens(1, seed=0)[0]
        for at, target in enumerate(targets):
            if target[-1] == IGNORED and self._closing_language is not None:
                shown[at, len(target) - 1] = self._closing_language
        if not self.packs:
            return self.batch(self.padded_inputs(tokens), wanted, labels=shown)
        inputs = {"input_ids": torch.tensor([[token for row in tokens for token in row]])}
        # Each model shifts padded labels in its own way, so the decoder's inputs are packed only after that.
        real = padded([[1] * len(row) for row in targets], 0).flatten().nonzero()[:, 0]
        pack = PairedPack([*map(len, tokens)], [*map(len, targets)])
        return self.batch(inputs, wanted.flatten()[real], labels=shown, real=real, pack=pack)

    def model_inputs(self, batch: Batch) -> dict[str, Any]:
        labels = batch["labels"].to(self.device)
        if hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            shifted = self.model.prepare_decoder_input_ids_from_labels(labels=labels)
        else:
            start = torch.full_like(labels[:, :1], self.source.config.decoder_start_token_id)
            shifted = torch.cat([start, labels[:, :-1]], dim=1)
            shifted = shifted.masked_fill(shifted == IGNORED, self.pad_id)
        if "real" in batch:
            shifted = shifted.flatten().index_select(0, batch["real"].to(self.device))[None]
        return super().model_inputs(batch) | {"decoder_input_ids": shifted}

    def probe_row(self, length: int) -> Row:
        return self.encode(Tokens(self.probe_tokens(length + 2, seed=length), self.probe_tokens(length, seed=0)))

    def verify(self, model: Any, device: torch.device) -> None:
        super().verify(model, device)
        is_compiled = self.settings.torch_compile and self.settings.do_train
        self.verify_packing("attention in bands would break the compiled graph" if is_compiled else None)

    def _packing_fault(self) -> str | None:
        first, row = self.probe_row(6), self.probe_row(5)
        other = self.encode(Tokens(self.probe_tokens(8, seed=1), self.probe_tokens(6, seed=2)))

        def after(*lead: Row) -> Probe:
            return Probe(lambda: self._head_inputs([*lead, row])[0, -row["target_size"] :])

        return self._fault_among(after(first), after(other), after())

    def adapt_generation(self, config: Any) -> None:
        if self._closing_language is not None:
            config.decoder_start_token_id = self._closing_language
        elif self.marks_languages:
            config.forced_bos_token_id = self._tokens("", "text_target")[0]


def _usual_length(tokenizer: Any) -> int:
    """The length at which a source is cut at inference, for a model without a table of positions."""
    stated: int = getattr(tokenizer, "model_max_length", NO_LIMIT)
    return stated if stated < NO_LIMIT else _USUAL_MAX_LENGTH
