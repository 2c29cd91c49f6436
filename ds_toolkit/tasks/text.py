"""What the tasks on Hugging Face models share: the tokenizer, lengths, and the check that rows stay apart."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, ClassVar

import numpy as np
import torch
from datasets.fingerprint import Hasher
from numpy.typing import NDArray
from torch import Tensor, nn

from ds_toolkit.batching.steps import Batch
from ds_toolkit.checks.comparison import FP32_TOLERANCE, Closeness
from ds_toolkit.checks.probe import Probe
from ds_toolkit.compat.torch.private import tree_leaves
from ds_toolkit.config.facts import Fact
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import IGNORED, Example, RowSchema
from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.load.build import base_model
from ds_toolkit.models.source import ModelSource
from ds_toolkit.models.unreached import unreached_modules
from ds_toolkit.tasks.base import Task
from ds_toolkit.tasks.length_checks import find_isolation_length
from ds_toolkit.tokenize.images import ImageEncoder

logger = logging.getLogger(__name__)

LEARNT = "\u27e6{}\u27e7"
BLANK_ANSWER = "An empty answer is learnt from {rows}."


class TextTask(Task):
    """A task on a Hugging Face model. A subclass that sets `name` is registered under it."""

    registry: ClassVar[dict[str, type["TextTask"]]] = {}
    head: ClassVar[Head]
    # The flags that mean something to this task and not to every other.
    own_flags: ClassVar[tuple[str, ...]] = ()
    # Whether `encode_all` honours --long_rows split.
    splits_rows: ClassVar[bool] = False
    # Whether it can learn from rows with images. A subclass must say so itself.
    takes_images: ClassVar[bool] = False
    # Of a task from outside the package, a checksum of its file, so that an edit invalidates the caches.
    checksum: ClassVar[str] = ""
    _longest_verified = 0

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            cls.registry[cls.name], cls.takes_images = cls, vars(cls).get("takes_images", False)

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        """Set the task up for a stored model. A subclass may look at the `training` rows, such as for their labels."""
        asks_for_dropout = settings.lora_dropout and not settings.use_peft
        if self.is_deterministic and (asks_for_dropout or settings.forwarded.get("neftune_noise_alpha")):
            flag = "lora_dropout" if asks_for_dropout else "neftune_noise_alpha"
            raise UserError(
                f"{self.name} compares outputs, which noise would set apart, so it has none. Drop --{flag}."
            )
        super().__init__(replace(source, head=self.head, sentence=None), settings)
        self.vocabulary = source.vocabulary
        self.images = ImageEncoder(source.processor, settings.max_pixels) if source.processor else None
        # Padding is masked by position, so any token serves, and the tokenizer is left as it came.
        known = [getattr(each, "pad_token_id", None) for each in (source.config.get_text_config(), source.tokenizer)]
        self.pad_id: int = next((token for token in known if token is not None and 0 <= token < self.vocabulary), 0)

    def unreached_parameters(self, model: nn.Module) -> list[nn.Parameter]:
        inputs = dict(self.images.call([self.images.blank_row["images"]])) if self.images else None
        paths = unreached_modules(self.source, self.settings.trust_remote_code, inputs)
        modules = (module for path, module in base_model(model).named_modules() if path in paths)
        return [parameter for module in modules for parameter in module.parameters()]

    @abstractmethod
    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        """The shape of a source, from its typical record."""

    @abstractmethod
    def encode(self, example: Example) -> Row: ...

    def encode_all(self, example: Example) -> list[Row]:
        """The rows from which an example is learnt. A task may make several of one, such as pieces of a long text."""
        return [self.encode(example)]

    def review(self, rows: Rows, split: str) -> None:
        """Look at a split's rows from all its sources, to refuse them or to say what may surprise."""

    def show(self, row: Row) -> str:
        """The row as the model reads it, with what it learns in `LEARNT`."""
        return self.spell(row["input_ids"])

    def why_unlearnt(self, is_cut: bool) -> str:
        """Why rows have no items, and the remedy. `is_cut` says whether any of them lost tokens."""
        if is_cut:
            return f"truncation to {self.max_length} tokens cuts off the whole answer. Raise --max_length."
        return "it has no answer tokens. Check its answers or labels."

    def past_positions(self, rows: Rows) -> NDArray[np.bool_]:
        """The rows whose chat or answer the model has no positions for, and which no flag asks to cut.

        An encoder has none, since its input is cut at inference too.
        """
        return np.zeros(len(rows), np.bool_)

    def longest_target(self) -> int:
        """The largest `Row.target_size` that truncation allows."""
        return 0

    def spell(self, tokens: list[int], **options: Any) -> str:
        """Decode tokens, special ones included. Without a tokenizer, the ids stand for the text."""
        tokens = [token for token in tokens if token != IGNORED]
        return self.tokenizer.decode(tokens, **options) if self.source.tokenizer else "".join(f"{t} " for t in tokens)

    def decode(self, tokens: list[int]) -> str:
        """Decode tokens without the special ones."""
        return self.spell(tokens, skip_special_tokens=True) if self.source.tokenizer else self.spell(tokens).strip()

    @abstractmethod
    def probe_row(self, length: int) -> Row:
        """A made-up row of this length."""

    def probe_batch(self, rows: int, source: int, target: int) -> Batch:
        """Made-up rows of these lengths, for tracing."""
        return self.collate([self.probe_row(source)] * rows)

    def probe_states(self, lengths: list[int]) -> Tensor:
        """What the model's body makes of made-up rows. An untrained head's loss would hide a difference in it."""
        outputs: list[Any] = []
        with base_model(self.model).base_model.register_forward_hook(lambda *call: outputs.append(call[-1])):
            self.plain_loss(self.model, self.collate_plain([*map(self.probe_row, lengths)]), training=False)
        states: Tensor = tree_leaves(outputs)[0]
        return states

    def verify_lengths(self, longest: int, tokens: int) -> None:
        longest = min(longest, self.max_length or longest)
        if longest > self._longest_verified and self.isolation_length is None:
            if harmless := find_isolation_length(self.comparison, self.probe_states, longest):
                if self.sequences_per_row > 1:
                    raise UserError(
                        f"An answer of more than {harmless:,} tokens with its prompt changes what this model makes of "
                        f"the other answer beside it. Set --max_length to {harmless} or less."
                    )
                self.isolation_length = self.probe_row(harmless)["source_size"]
                logger.info(
                    f"A row of more than {self.isolation_length:,} tokens changes what this model makes of the rows "
                    "beside it, so each such row gets a micro-batch of its own."
                )
            self._longest_verified = longest

    def with_pad_token(self, config: Any) -> Any:
        """Give a classifier's config a pad token, since a decoder classifies at the last token that is not that."""
        if getattr(config.get_text_config(), "pad_token_id", None) is None:
            tokenizer = self.source.tokenizer
            if tokenizer is not None and tokenizer.pad_token is None:
                tokenizer.pad_token = tokenizer.eos_token
            self.pad_id = config.get_text_config().pad_token_id = getattr(tokenizer, "pad_token_id", None) or 0
        return config

    def length_of(self, flag: str, default: int, limit: int | None = None) -> int:
        given, limit = getattr(self.settings, flag), limit or self.source.position_limit
        if given and limit and given > limit:
            raise UserError(f"--{flag} is {given}, but the model has {limit} positions. Give {limit} or less.")
        return int(given or min(default, limit or default))

    @property
    def tokenizer(self) -> Any:
        if self.source.tokenizer is None:
            raise UserError("Text needs a tokenizer, and the model has none. Name one with --tokenizer_name.")
        return self.source.tokenizer

    def identity(self) -> object:
        """Everything that `encode` depends on, as the key of its cache."""
        tokenizer: Any = self.source.tokenizer
        if hasattr(tokenizer, "backend_tokenizer"):
            # The backend keeps the truncation and padding of its last call, which are no part of what it is.
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
            content = (tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map)
            options = (tokenizer.truncation_side, tokenizer.model_input_names, tokenizer.split_special_tokens)
            tokenizer = (type(tokenizer).__name__, repr(options), *content)
        # Any entry may matter to some task, such as the count of token types to a classifier.
        config = {name: value for name, value in self.source.config.to_dict().items() if name != "_name_or_path"}
        limits = (self.vocabulary, self.max_length, self.settings.max_length, self.max_target_length, repr(config))
        tokenizer = (tokenizer, self.source.processor.to_json_string()) if self.images else tokenizer
        return (self.name, self.checksum, Hasher.hash(tokenizer), limits, self.settings.values_with(Fact.TOKENS))

    def tokenise(self, limit: int, **texts: Any) -> tuple[Any, int]:
        """The encoding, and how many tokens were cut. The tokenizer truncates, so that its closing tokens survive."""
        encoding = self.tokenizer(**texts, verbose=False)
        if len(encoding["input_ids"]) <= limit:
            return encoding, 0
        return self.tokenizer(**texts, truncation=True, max_length=limit), len(encoding["input_ids"]) - limit

    def check_vocabulary(self, input_ids: list[int], labels: Iterable[int] = ()) -> None:
        tokens = [*input_ids, *(label for label in labels if label != IGNORED)]
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self.vocabulary:
                raise BadRowError(
                    f"token {token} is outside the model's vocabulary of {self.vocabulary}. Use the model's tokenizer"
                )

    def probe_tokens(self, length: int, seed: int) -> list[int]:
        """Draw ordinary tokens from the middle of the vocabulary, since special ones sit at either end."""
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(self.vocabulary // 4, self.vocabulary // 2, (length,), generator=generator).tolist()

    def padded_inputs(self, rows: list[list[int]]) -> dict[str, Tensor]:
        return {"input_ids": padded(rows, self.pad_id), "attention_mask": padded([[1] * len(row) for row in rows], 0)}

    def require_rows_apart(
        self,
        rows: list[Row],
        together: Callable[[list[Row]], Tensor],
        alone: Callable[[Row], Tensor],
        closeness: Closeness | None = None,
        outputs: Tensor | None = None,
    ) -> None:
        """Refuse a model whose outputs for two rows in a padded batch are not those of each row alone.

        Both functions give their rows' outputs in turn, along the first dimension. `outputs` is `together(rows)`, if
        the caller has that already.
        """
        batched = Probe(partial(together, rows), outputs)
        one_by_one = Probe(lambda: torch.cat([alone(row) for row in rows]))
        is_apart = self.comparison.agree(batched, one_by_one, closeness or _are_close)
        if is_apart and self.settings.is_rounded_coarsely:
            # A dependence that is smaller than the noise still shows when only the first row's tokens change. Its last
            # token stays, since a classifier may look for it.
            tokens = rows[0]["input_ids"]
            other = rows[0] | {"input_ids": [*self.probe_tokens(len(tokens) - 1, seed=8), tokens[-1]]}
            beside_other = Probe(partial(together, [other, rows[1]]))
            of_second = itemgetter(slice(len(alone(rows[0])), None))
            is_apart = self.comparison.is_independent(batched.part(of_second), beside_other.part(of_second))
        if not is_apart:
            raise UserError(
                "This model gives a row another result beside other rows or padding than alone, so training would "
                "depend on the strategy. Use another model, or try --attn_implementation eager."
            )


def _are_close(together: Tensor, alone: Tensor) -> bool:
    # A new head's logits may be near zero, while their rounding comes from states near one.
    return bool((alone - together).norm() <= FP32_TOLERANCE * together.norm().clamp(min=1))


def padded(rows: list[list[int]], filler: int, side: str = "right") -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler, padding_side=side)
