"""Encoder-decoders: summarisation, translation, and any other text to text."""

import logging
from typing import Any

import torch

from ds_toolkit.checks.probe import Probe
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import IGNORED, Example, Pair, Tokens
from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row
from ds_toolkit.data.steps import Batch
from ds_toolkit.errors import UserError, suggestion
from ds_toolkit.models.heads import Head
from ds_toolkit.models.paired_packing import PairedPack
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.language_model import LanguageModelTask
from ds_toolkit.tasks.text import BLANK_ANSWER, LEARNT, padded

logger = logging.getLogger(__name__)

# The length that T5 and most other encoder-decoders were trained on; their attention grows with its square.
_USUAL_MAX_LENGTH = 512


class Seq2Seq(LanguageModelTask):
    """Fine-tunes an encoder-decoder on sources and targets."""

    name = "seq2seq"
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
        super().__init__(source, settings.with_defaults({"source_prefix": stored.get("prefix") or ""}))
        if self.settings.source_prefix != settings.source_prefix:
            logger.info(f"The model's prefix for {settings.task_params} is {self.settings.source_prefix!r}.")
        self.max_length = self.length_of("max_length", source.position_limit or _USUAL_MAX_LENGTH)
        self.max_prompt_length = self.max_length
        # Multilingual tokenizers, such as mBART's, mark each text with its language.
        self.marks_languages = hasattr(source.tokenizer, "set_tgt_lang_special_tokens")
        if self.marks_languages and settings.source_lang and settings.target_lang:
            try:
                self.tokenizer.src_lang, self.tokenizer.tgt_lang = settings.source_lang, settings.target_lang
                is_known = all(
                    self.tokenizer.unk_token_id not in self._tokenise("", self.max_length, side)[0]
                    for side in ("text", "text_target")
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
            case Pair(source, reference):
                tokens, cut = self._tokenise(self.settings.source_prefix + source, self.max_length, "text")
                labels = []
                if reference is not None:
                    labels, cut_of_target = self._tokenise(reference, self.max_target_length, "text_target")
                    cut += cut_of_target
                    end = self.tokenizer.eos_token_id
                    if end is not None and end not in labels[-2:] and len(labels) < self.max_target_length:
                        labels.append(end)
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
        )

    def longest_target(self) -> int:
        return self.max_target_length

    def show(self, row: Row) -> str:
        return f"{self.spell(row['input_ids'])}\n{LEARNT.format(self.spell(row['labels']))}"

    def _tokenise(self, text: str, limit: int, side: str) -> tuple[list[int], int]:
        encoding, cut = self.tokenise(limit, **{side: text})
        return encoding["input_ids"], cut

    def collate_plain(self, rows: list[Row]) -> Batch:
        tokens = [row["input_ids"] for row in rows] or [[self.pad_id]]
        targets = [row["labels"] or [IGNORED] for row in rows] or [[IGNORED]]
        wanted = padded(targets, IGNORED)
        # mBART starts from a row's last real label, so a row without any needs a stand-in.
        shown = wanted.clone()
        shown[(wanted == IGNORED).all(dim=1), 0] = self.probe_tokens(1, seed=0)[0]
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
        if self.marks_languages:
            empty_target = self._tokenise("", self.max_target_length, "text_target")[0]
            if empty_target[0] == self.tokenizer.eos_token_id:
                # The language's code closes a target, and the model moves it to the front (mBART).
                config.decoder_start_token_id = empty_target[-1]
            else:
                config.forced_bos_token_id = empty_target[0]
