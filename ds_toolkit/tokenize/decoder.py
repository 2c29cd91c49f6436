"""Tokenises data for decoder-only models: each text, prompt with answer, or chat becomes tokens with labels."""

from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import IGNORED, Example, RowSchema, Tokens
from ds_toolkit.data.fields import Fields, by_plain_name
from ds_toolkit.data.images import RowImage
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.schemas.generative import has_chosen_and_rejected
from ds_toolkit.data.schemas.preferences import verdict_column
from ds_toolkit.data.sequences import branches_of
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tokenize.chat_template import PLAIN_TEMPLATE
from ds_toolkit.tokenize.encoder import LEARNT, NO_LIMIT, Encoder
from ds_toolkit.tokenize.prompt_format import Prompting
from ds_toolkit.tokenize.rendered import RENDERED
from ds_toolkit.tokenize.sequences import SequenceEncoder, as_one_row
from ds_toolkit.tokenize.served_template import for_plain_prompts
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.text import first_few


class DecoderEncoder(Encoder):
    """Tokenises rows for a decoder-only model.

    The loss covers every token of a plain text. In a chat or a prompt with an answer, it covers only the answers.
    """

    prompting: Prompting
    # Whether training on chats gives a chat format to a model that was so far prompted with plain text.
    teaches_chat_format = False

    def __init__(self, source: ModelSource, settings: Settings, head: Head = Head.CAUSAL_LM) -> None:
        if settings.max_target_length:
            raise UserError("--max_target_length is for encoder-decoders. Here --max_length bounds the whole row.")
        self.prompting = Prompting(source, settings)
        super().__init__(source, self.prompting.settings, head)
        self.max_length = self.length_of("max_length", NO_LIMIT)
        self.sequences = SequenceEncoder(self, self.prompting.stored)
        # The tokens that end a turn of the chat template. They are known once a file has chats.
        self.stop_tokens: list[int] = []

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        return self.adopt(self.prompting.recognise(fields, source, split))

    def adopt(self, schema: RowSchema) -> RowSchema:
        """Prepare the tokenizer for a data file that is read with `schema`, and return `schema` unchanged.

        Nothing is done unless the file holds chats. For chats, the tokenizer gets a chat template if it needs one. The
        template's end-of-turn tokens are also stored, so that generation can stop at them.
        """
        if not schema.is_chat:
            return schema
        settings, stored = self.settings, self.prompting.stored
        is_replaced = settings.apply_chat_template or (settings.do_train and self.teaches_chat_format)
        if stored.is_plain and not is_replaced:
            # This template writes the model's plain prompts, as a server would. `self.sequences` adds the prefix.
            self.tokenizer.chat_template = for_plain_prompts(self.tokenizer, "", stored.prompt_kind == "source")
            self.sequences = SequenceEncoder(self, stored)
        # Without training, a prompt must not go through a template that the model has never seen.
        if not self.tokenizer.chat_template and (settings.do_train or not schema.is_pair):
            self.tokenizer.chat_template = PLAIN_TEMPLATE
            notify(
                'The tokenizer has no chat template, so turns are headed "User:" and "Assistant:". The saved model '
                "keeps that template; give another with --chat_template."
            )
        self._find_stop_tokens()
        return schema

    def _find_stop_tokens(self) -> None:
        if self.source.head.generates and not self.stop_tokens:
            self.stop_tokens = self.sequences.chats.stop_tokens()

    def encode(self, example: Example) -> Row:
        return self.sequences.cut(self.sequences.of(example)[-1], self.max_length)

    def encode_prompt(self, example: Example) -> Row:
        # Generation shortens a long prompt in its middle, so its end must not be cut here.
        return self.sequences.cut(self.sequences.of(example)[-1], NO_LIMIT)

    def review(self, rows: Rows, split: str) -> None:
        self.prompting.store(rows, split)
        if RENDERED in rows.remarks():
            self._find_stop_tokens()
        if self.source.head.generates and (split == "train" or not self.settings.do_train):
            self._note_plain_rows([part for part in rows.each_source if not part.schema.is_chat])

    def _note_plain_rows(self, plain: list[Rows]) -> None:
        """Tell the user if data files are read as plain text in a way that the user may not expect.

        Examples are a --system_prompt that has no effect, and a .txt file in which each line is a separate row.
        """
        settings, pairs = self.settings, [part.source.name for part in plain if part.schema.is_pair]
        if plain and settings.applies_chat_template and settings.given & {"apply_chat_template", "system_prompt"}:
            names = first_few([part.source.name for part in plain], 3)
            notify(f"{names} has no questions to make a chat of, and is taken as it stands.")
        elif pairs and settings.system_prompt and "system_prompt" in settings.given:
            notify(f"--system_prompt is for chats, and --apply_chat_template is off for {first_few(pairs, 3)}.")
        texts = [part.source for part in plain if part.schema.description == "text" and not settings.document_per]
        if names := first_few([text.name for text in texts if ".txt" in Path(text.files[0].name).suffixes], 3):
            notify(f"Each line of {names} is a row. For longer ones, add --document_per paragraph or file.")

    def adapt_generation(self, config: Any) -> None:
        ends = end_tokens(config)
        learnt = dict.fromkeys([*self.stop_tokens, getattr(self.source.tokenizer, "eos_token_id", None)])
        if missing := [token for token in learnt if token is not None and token not in ends]:
            config.eos_token_id = [*missing, *ends]

    def past_positions(self, rows: Rows) -> NDArray[np.bool_]:
        return (rows.column("tokens_cut") > 0) & (self.settings.max_length is None)

    def show(self, row: Row) -> str:
        whole, *earlier = branches_of(row)
        return "\n\nand\n\n".join(map(self.show_sequence, [*earlier, whole]))

    def show_sequence(self, row: Row) -> str:
        # For each token: the image that it belongs to or, for a text token, whether it is a target token.
        kinds: list[bool | RowImage] = [False, *(label != IGNORED for label in row["labels"][1:])]
        for image in row.get("images", []):
            kinds[image["start"] : image["end"]] = [image] * (image["end"] - image["start"])

        def shown(kind: bool | RowImage, tokens: list[int]) -> str:
            if isinstance(kind, dict):
                return f"[{kind['path']}, {kind['width']}x{kind['height']}, {len(tokens):,} tokens]"
            return (LEARNT if kind else "{}").format(self.spell(tokens))

        runs = groupby(zip(row["input_ids"], kinds, strict=False), lambda pair: pair[1])
        return "".join(shown(kind, [token for token, _ in run]) for kind, run in runs)

    def probe_row(self, length: int) -> Row:
        tokens = self.probe_tokens(length, seed=length)
        return self.sequences.cut(self.sequences.of(Tokens(tokens, [IGNORED, IGNORED, *tokens[2:]]))[0], length)


class SupervisedEncoder(DecoderEncoder):
    """Tokenises rows for next-token prediction. A long document is split into several rows."""

    teaches_chat_format = True

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        schema, columns = self.prompting.recognise(fields, source, split), by_plain_name(fields)
        if split == "train" and has_chosen_and_rejected(columns):
            notify(f"The rejected answers of {source} are not read. To learn from its pairs, add --task dpo.")
        elif split == "train" and verdict_column(columns):
            notify(
                f"Every row of {source} is learnt, whatever its label. To learn what to avoid from those that are "
                "false, add --task kto."
            )
        return self.adopt(schema)

    def encode_all(self, example: Example) -> list[Row]:
        sequences, piece = self.sequences.of(example), self._piece_length(example)
        if piece and any(len(sequence.encoded.tokens) > piece for sequence in sequences):
            return [row for sequence in sequences for row in self.sequences.split(sequence, piece)]
        return [as_one_row([self.sequences.cut(sequence, self.max_length) for sequence in sequences])]

    def _piece_length(self, example: Example) -> int | None:
        """Return the length of the rows into which a long example is split, or None if it is never split."""
        if self.settings.long_rows not in (None, "split"):
            return None
        if self.sequences.is_document(example):
            return self.usual_length
        is_tokenised_document = isinstance(example, Tokens) and example.labels is None
        return self.max_length if is_tokenised_document or self.settings.long_rows == "split" else None


def end_tokens(config: Any) -> list[int]:
    """Return the tokens at which a generation config stops."""
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    return [token for token in ends if token is not None]
