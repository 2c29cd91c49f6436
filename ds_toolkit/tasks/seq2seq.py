"""The task that fine-tunes encoder-decoder models for summarisation, translation or any other text-to-text job."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from ds_toolkit.batching.batches import BatchFormat, ModelBatch, TokenBatch
from ds_toolkit.batching.collate import padded, padded_inputs
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import IGNORED, Example, Pair, RowSchema, Tokens
from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.errors import UserError, suggestion
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.attention.paired_packing import PairedPack
from ds_toolkit.tasks.parts.cross_entropy import CrossEntropy
from ds_toolkit.tasks.parts.generator import LanguageModelFlags, TextGenerator
from ds_toolkit.tasks.task import Task
from ds_toolkit.tokenize.delimiters import LITERAL_CONTROL_TOKEN, EndToken
from ds_toolkit.tokenize.encoder import BLANK_ANSWER, LEARNT, NO_LIMIT, Encoder
from ds_toolkit.tokenize.prompt_format import Prompting
from ds_toolkit.utils.notices import notify

# The length that T5 and most other encoder-decoders were trained on; their attention grows with its square.
_USUAL_MAX_LENGTH = 512


class Seq2SeqFlags(LanguageModelFlags, task="seq2seq"):
    """Lists the general flags, such as --label_smoothing_factor, that a run with --task seq2seq accepts."""

    accepts = (*LanguageModelFlags.accepts, "label_smoothing_factor", "dataset_text_field")


class Seq2SeqEncoder(Encoder):
    """Tokenises each example into source tokens for the model's encoder, and target tokens for the model's decoder."""

    prompting: Prompting

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        entries, name = getattr(source.config, "task_specific_params", None) or {}, settings.task_params
        if name and name not in entries:
            notify(
                f"The model has no entry {name!r} in task_specific_params, so --task_params gives no prefix."
                + suggestion(name, entries)
            )
        prefix = (entries.get(name) or {}).get("prefix")
        self.prompting = Prompting(source, settings.with_defaults({"source_prefix": prefix}) if prefix else settings)
        settings = self.prompting.settings
        super().__init__(source, settings, Head.SEQ2SEQ_LM)
        if prefix and "source_prefix" not in settings.given:
            notify(f"The model's prefix for {name} is {settings.source_prefix!r}.")
        # For a model without a table of positions, the default is the length at which inference cuts a source.
        stated = getattr(source.tokenizer, "model_max_length", NO_LIMIT)
        usual = stated if stated < NO_LIMIT else _USUAL_MAX_LENGTH
        self.max_length = self.length_of("max_length", source.position_limit or usual)
        self.max_target_length = self.length_of("max_target_length", NO_LIMIT)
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

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        return self.prompting.recognise(fields, source, split)

    def review(self, rows: Rows, split: str) -> None:
        self.prompting.store(rows, split)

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
                    # A truncated target gets no end token. If targets end with a language code, as in mBART, one
                    # position is kept for that code, but it adds nothing to the loss.
                    due = [IGNORED] if self.closing_language is not None else []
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
        ) | (
            {"remark": LITERAL_CONTROL_TOKEN}
            if isinstance(example, Pair) and self._end_token.is_inside(reference or "")
            else {}
        )

    def _tokens(self, text: str, side: str) -> list[int]:
        return list(self.tokenizer(**{side: text}, verbose=False)["input_ids"])

    def _bare(self, text: str) -> str:
        """Strip a literal start or end token from the text if the tokenizer adds that token anyway."""
        if self.tokenizer.bos_token_id in self._added_to_source:
            text = text.removeprefix(self.tokenizer.bos_token)
        return self._end_token.stripped_from(text) if self.tokenizer.eos_token_id in self._added_to_source else text

    @cached_property
    def _added_to_source(self) -> list[int]:
        return self._tokens("", "text")

    def _source_tokens(self, pair: Pair) -> tuple[list[int], int]:
        """Tokenise a source text, and return its tokens and the number of tokens that truncation removed.

        A source that is too long normally loses its end. If the source ends with a question, its middle is removed
        instead, so that the question is kept.
        """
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
    def closing_language(self) -> int | None:
        """The token id of the target language, if the tokenizer puts it at the end of each target, and otherwise None.

        mBART's tokenizer does so, and the model then moves that token to the start of the decoder's input.
        """
        empty_target = self._tokens("", "text_target") if self.marks_languages else []
        return empty_target[-1] if empty_target and empty_target[0] == self.tokenizer.eos_token_id else None

    def past_positions(self, rows: Rows) -> NDArray[np.bool_]:
        is_full = rows.column("target_size") == self.max_target_length
        return np.asarray(is_full & (rows.column("tokens_cut") > 0) & (self.settings.max_target_length is None))

    def show(self, row: Row) -> str:
        return f"{self.spell(row['input_ids'])}\n{LEARNT.format(self.spell(row['labels']))}"

    def probe_row(self, length: int) -> Row:
        return self.encode(Tokens(self.probe_tokens(length + 2, seed=length), self.probe_tokens(length, seed=0)))

    def traced_row(self, source_size: int, target_size: int) -> Row:
        unbounded = copy.copy(self)
        unbounded.max_length = unbounded.max_target_length = NO_LIMIT
        return unbounded.encode(Tokens(self.probe_tokens(source_size, 0), self.probe_tokens(target_size, 0)))

    def adapt_generation(self, config: Any) -> None:
        if self.closing_language is not None:
            config.decoder_start_token_id = self.closing_language
        elif self.marks_languages:
            config.forced_bos_token_id = self._tokens("", "text_target")[0]


@dataclass(frozen=True)
class Seq2SeqCollator:
    """Builds an encoder-decoder's micro-batch, in which the sources and the targets are either padded or packed.

    Packing concatenates all sources into one sequence, and all targets into another.
    """

    encoder: Seq2SeqEncoder

    def __call__(self, rows: list[Row], form: BatchFormat) -> TokenBatch:
        encoder = self.encoder
        sources = [row["input_ids"] for row in rows] or [[encoder.pad_id]]
        targets = [row["labels"] or [IGNORED] for row in rows] or [[IGNORED]]
        labels = padded(targets, IGNORED)
        # mBART starts its decoder from a row's last real label, so a row without any label needs a dummy label.
        shown = labels.clone()
        shown[(labels == IGNORED).all(dim=1), 0] = encoder.probe_tokens(1, seed=0)[0]
        for index, target in enumerate(targets):
            if target[-1] == IGNORED and encoder.closing_language is not None:
                shown[index, len(target) - 1] = encoder.closing_language
        batch = ModelBatch(inputs=padded_inputs(sources, encoder.pad_id), decoder_labels=shown, pad_id=encoder.pad_id)
        labels = labels.flatten()
        if form.packs:
            batch["inputs"] = {"input_ids": torch.tensor([[token for source in sources for token in source]])}
            batch["pack"] = PairedPack([*map(len, sources)], [*map(len, targets)])
            batch["unpadded"] = padded([[1] * len(target) for target in targets], 0).flatten().nonzero()[:, 0]
            labels = labels[batch["unpadded"]]
        # Find the target positions here, on the CPU, because `nonzero` would synchronise the GPU.
        positions = (labels != IGNORED).nonzero()[:, 0]
        return TokenBatch(**batch, positions=positions, targets=labels[positions])


class Seq2Seq(Task[TokenBatch]):
    """Fine-tunes an encoder-decoder to generate each row's target text from the row's source text."""

    name = "seq2seq"
    flags_class = Seq2SeqFlags
    head = Head.SEQ2SEQ_LM
    loss_metrics = ("mean_token_accuracy",)
    can_pack = generates_by_default = True

    @classmethod
    def build(cls, source: ModelSource, settings: Settings, training: Source | None) -> Self:
        encoder, objective = Seq2SeqEncoder(source, settings), CrossEntropy(settings.label_smoothing_factor)
        return cls(encoder, Seq2SeqCollator(encoder), objective, TextGenerator(encoder))
