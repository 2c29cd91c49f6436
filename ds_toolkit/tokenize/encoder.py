"""Defines `Encoder`: the part of a task that turns the rows of a data file into tokens."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from datasets.fingerprint import Hasher
from numpy.typing import NDArray

from ds_toolkit.config.facts import Fact
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import IGNORED, Example, RowSchema
from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tokenize.images import ImageEncoder
from ds_toolkit.tokenize.prompt_format import Prompting

# The default length of the rows into which a plain document is split, of a sequence under --packing, and of the rows
# that the planner assumes when it has no data.
USUAL_LENGTH = 2048
# The length limit of a model without a table of position embeddings. It is larger than any row that can be read.
NO_LIMIT = 2**30
# How --dry_run marks the tokens that the model learns.
LEARNT = "\u27e6{}\u27e7"
BLANK_ANSWER = "An empty answer is learnt from {rows}."


class Encoder:
    """Turns the rows of a data file into tokens. A subclass implements `recognise`, `encode` and `probe_row`."""

    # The limits on `Row.source_size` and `Row.target_size`.
    max_length = max_target_length = 0
    # The model's prompt format, if this encoder makes prompts.
    prompting: Prompting | None = None
    # Entries that this encoder has set in the tokenizer's config, which a saved model must keep.
    tokenizer_settings: dict[str, Any] = {}  # noqa: RUF012 (replaced, never changed)

    def __init__(self, source: ModelSource, settings: Settings, head: Head) -> None:
        """Store the run's settings, and the description of the model to load (`source`).

        `head` says which output head to load the model with. A subclass may change `self.settings` and `self.source`
        afterwards.
        """
        self.source, self.settings = replace(source, head=head, sentence=None), settings
        self.images = ImageEncoder(source.processor, settings.max_pixels) if source.processor else None

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        """Work out what the columns of the file named `source` mean, and return the `RowSchema` that reads its rows.

        `fields` has every column of the file, each with a typical value.
        """
        raise NotImplementedError

    def encode(self, example: Example) -> Row:
        """Tokenise one example. If it cannot be used, raise `BadRowError`, and the user is told which row it was."""
        raise NotImplementedError

    def probe_row(self, length: int) -> Row:
        """Return a made-up row of this length, for the start-up checks and the planner."""
        raise NotImplementedError

    def encode_all(self, example: Example) -> list[Row]:
        """Return all training rows of an example. There may be several, as when a long document is split."""
        return [self.encode(example)]

    def encode_prompt(self, example: Example) -> Row:
        """Tokenise a prompt for `generate` or `chat`."""
        return self.encode(example)

    def probe_rows(self) -> list[Row]:
        """Return two made-up rows of different lengths, so that a batch of both has padding."""
        return [self.probe_row(7), self.probe_row(4)]

    def traced_row(self, source_size: int, target_size: int) -> Row:
        """Return a made-up row with `source_size` input tokens and `target_size` decoder tokens.

        The planner traces a forward pass on the row to predict memory use.
        """
        return self.probe_row(source_size)

    def review(self, rows: Rows, split: str) -> None:
        """Inspect a split once all of its rows are tokenised. A subclass may raise `UserError` or show notices here."""

    def adapt_generation(self, config: Any) -> None:
        """Change a generation config so that generation starts and stops with the same tokens as the training rows."""

    def show(self, row: Row) -> str:
        """Decode a row for display. A subclass may put the tokens that the loss covers in the brackets `LEARNT`."""
        return self.spell(row["input_ids"])

    def facts(self) -> dict[str, str]:
        """Return extra lines, by their headings, for the summary that a run prints before its first step."""
        return {}

    def target_of(self, row: Row) -> Any:
        """Return a row's answer in the form in which users see predictions, or None if the row has no answer."""
        return row["reference"]

    def why_unlearnt(self, is_cut: bool) -> str:
        """Return the part of a message that says why some rows add nothing to the loss, and how to fix that.

        `is_cut` says whether any of those rows was truncated.
        """
        if is_cut:
            return f"truncation to {self.max_length} tokens cuts off the whole answer. Raise --max_length."
        return "it has no answer tokens. Check its answers or labels."

    def length_remedy(self) -> str | None:
        """Return the advice on rows that are too long, if no flag could keep them. It has no full stop."""
        return None

    def groups_of(self, rows: Rows) -> NDArray[np.int64] | None:
        """Return a number for each row, if --validation_split must keep the rows with the same number together."""
        return None

    def past_positions(self, rows: Rows) -> NDArray[np.bool_]:
        """Return a mask of the rows that were truncated at the model's context length, rather than by a length flag.

        This base method marks no row, because truncation is normal for a model such as BERT: it happens at inference
        too.
        """
        return np.zeros(len(rows), np.bool_)

    def parts_of(self, size: tuple[int, int], is_packed: bool) -> list[tuple[int, int]]:
        """Estimate the sizes of the sequences that the model runs for one scheduled sequence of this size.

        That is the sequence itself, unless the collator cuts it up, as it cuts a reranker's row into its pairs.
        """
        return [size]

    def longest_target(self) -> int:
        """Return the most tokens that a row's target sequence (`Row.target_size`) can have after truncation."""
        return self.max_target_length

    @property
    def usual_length(self) -> int:
        """The sequence length to use when the data does not suggest one, as when splitting a long document into rows.

        It is --max_length if that flag is set. Otherwise it is this encoder's length limit or 2,048, whichever is
        smaller.
        """
        return self.settings.max_length or min(self.max_length, USUAL_LENGTH)

    @property
    def tokenizer(self) -> Any:
        if self.source.tokenizer is None:
            raise UserError("Text needs a tokenizer, and the model has none. Name one with --tokenizer_name.")
        return self.source.tokenizer

    @cached_property
    def vocabulary(self) -> int:
        return self.source.vocabulary

    @cached_property
    def pad_id(self) -> int:
        """The id of the padding token.

        If the model has none, token 0 is used. Any token will do, because padding is masked by its position and not by
        its id.
        """
        owners = (self.source.config.get_text_config(), self.source.tokenizer)
        named = [getattr(owner, "pad_token_id", None) for owner in owners]
        return next((token for token in named if token is not None and 0 <= token < self.vocabulary), 0)

    def with_pad_token(self, config: Any) -> Any:
        """Give a classifier's config a pad token if it has none, and return the config.

        A decoder-only classifier needs a pad token, because it classifies at the last token that is not padding.
        """
        if getattr(config.get_text_config(), "pad_token_id", None) is None:
            tokenizer = self.source.tokenizer
            if tokenizer is not None and tokenizer.pad_token is None:
                tokenizer.pad_token = tokenizer.eos_token
            self.pad_id = config.get_text_config().pad_token_id = getattr(tokenizer, "pad_token_id", None) or 0
        return config

    def length_of(self, flag: str, default: int, limit: int | None = None) -> int:
        """Return the value of a length flag such as --max_length, or `default` if the flag is unset.

        The result never exceeds `limit`, which defaults to the model's context length. A larger `default` is lowered to
        the limit, and a larger flag raises `UserError`.
        """
        given, limit = self.settings.value(flag), limit or self.source.position_limit
        if given and limit and given > limit:
            raise UserError(f"--{flag} is {given}, but the model has {limit} positions. Give {limit} or less.")
        return int(given or min(default, limit or default))

    def identity(self) -> object:
        """Return everything that `encode` depends on, such as the tokenizer, for use in the key of the token cache."""
        tokenizer: Any = self.source.tokenizer
        if hasattr(tokenizer, "backend_tokenizer"):
            # The backend remembers the truncation and padding of its last call, which must not change the key.
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
            content = (tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map)
            options = (tokenizer.truncation_side, tokenizer.model_input_names, tokenizer.split_special_tokens)
            tokenizer = (type(tokenizer).__name__, repr(options), *content)
        # Any entry of the config may matter to some encoder, as the count of token types does to a classifier's.
        config = {name: value for name, value in self.source.config.to_dict().items() if name != "_name_or_path"}
        limits = (self.vocabulary, self.max_length, self.settings.max_length, self.max_target_length, repr(config))
        processor = self.images and self.source.processor.to_json_string()
        prompt_kind = self.prompting and self.prompting.stored.prompt_kind
        return Hasher.hash((tokenizer, processor)), limits, self.settings.values_with(Fact.TOKENS), prompt_kind

    def tokenise(self, limit: int, **texts: Any) -> tuple[Any, int]:
        """Tokenise the texts to at most `limit` tokens, and return the encoding and the number of tokens that were cut.

        The tokenizer itself does the truncation, so that the special tokens at the end are kept.
        """
        encoding = self.tokenizer(**texts, verbose=False)
        if len(encoding["input_ids"]) <= limit:
            return encoding, 0
        return self.tokenizer(**texts, truncation=True, max_length=limit), len(encoding["input_ids"]) - limit

    def spell(self, tokens: list[int], **options: Any) -> str:
        """Decode tokens to text, including special tokens. If the model has no tokenizer, write out the token ids."""
        tokens = [token for token in tokens if token != IGNORED]
        return self.tokenizer.decode(tokens, **options) if self.source.tokenizer else "".join(f"{t} " for t in tokens)

    def decode(self, tokens: list[int]) -> str:
        """Decode tokens to text, leaving out special tokens."""
        return self.spell(tokens, skip_special_tokens=True) if self.source.tokenizer else self.spell(tokens).strip()

    def check_vocabulary(self, input_ids: list[int], labels: Iterable[int] = ()) -> None:
        """Raise `BadRowError` if a token id or a label is outside the model's vocabulary."""
        tokens = [*input_ids, *(label for label in labels if label != IGNORED)]
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocabulary:
                raise BadRowError(
                    f"token {token} is outside the model's vocabulary of {self.vocabulary}. Use the model's tokenizer"
                )

    def probe_tokens(self, length: int, seed: int) -> list[int]:
        """Return random token ids for a made-up row.

        They come from the middle of the vocabulary, because special tokens usually sit at its start or its end.
        """
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(self.vocabulary // 4, self.vocabulary // 2, (length,), generator=generator).tolist()
