"""What the tasks that predict tokens share: the loss, its verification, generation and its scores."""

import copy
from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch
from datasets.fingerprint import Hasher
from torch import Tensor, nn
from transformers import GenerationConfig

from ds_toolkit.data.rows import Row
from ds_toolkit.data.shapes import IGNORED, BadRowError
from ds_toolkit.data.steps import Batch
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.models.head_loss import Supervision, chunked_loss, full_logits_loss
from ds_toolkit.models.logit_tail import TailStep, record_tail
from ds_toolkit.models.packing import rows_of
from ds_toolkit.models.source import ModelSource, loading
from ds_toolkit.settings import Settings
from ds_toolkit.tasks.base import Task
from ds_toolkit.tasks.text_metrics import rouge_and_bleu

_DEFAULT_MAX_LENGTH = 2048
_DEFAULT_MAX_TARGET_LENGTH = 256


class LanguageModelTask(Task):
    model: Any
    device: torch.device

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        self.source, self.settings = source, settings
        self.vocabulary = source.vocabulary
        self.max_length = self._length("max_length", _DEFAULT_MAX_LENGTH)
        self.max_target_length = self._length("max_target_length", _DEFAULT_MAX_TARGET_LENGTH)
        self.max_new_tokens = self._length("generation_max_length", self.max_target_length)
        self.generation_config = _read_generation_config(settings.generation_config)
        # Padding is masked by position, so any token serves, and the tokenizer is left as it came.
        known = (getattr(source.config, "pad_token_id", None), getattr(source.tokenizer, "pad_token_id", None))
        self.pad_id: int = next((token for token in known if token is not None and 0 <= token < self.vocabulary), 0)
        # None where the head cannot be chunked.
        self.tail: list[TailStep] | None = None

    def _length(self, flag: str, default: int) -> int:
        given, limit = getattr(self.settings, flag), self.source.position_limit
        if given and limit and given > limit:
            raise UserError(f"--{flag} is {given}, but the model has {limit} positions. Give {limit} or less.")
        return int(given or min(default, limit or default))

    @property
    def tokenizer(self) -> Any:
        if self.source.tokenizer is None:
            raise UserError("Text needs a tokenizer, and the model has none. Name one with --tokenizer_name.")
        return self.source.tokenizer

    def identity(self) -> object:
        tokenizer: Any = self.source.tokenizer
        if hasattr(tokenizer, "backend_tokenizer"):
            # The backend keeps the truncation of its last call, and that is no part of what it is.
            tokenizer.backend_tokenizer.no_truncation()
            content = (tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.eos_token_id)
            tokenizer = (type(tokenizer).__name__, tokenizer.truncation_side, *content)
        options = (self.settings.source_prefix, self.settings.source_lang, self.settings.target_lang)
        return (self.name, Hasher.hash(tokenizer), self.vocabulary, self.max_length, self.max_target_length, options)

    def check_vocabulary(self, input_ids: list[int], labels: list[int]) -> None:
        for token in (*input_ids, *(label for label in labels if label != IGNORED)):
            if not 0 <= token < self.vocabulary:
                raise BadRowError(
                    f"token {token} is outside the model's vocabulary of {self.vocabulary}. Use the model's tokenizer"
                )

    def decode(self, tokens: list[int]) -> str:
        """Without a tokenizer, the ids stand for the text."""
        tokens = [token for token in tokens if token != IGNORED]
        if self.source.tokenizer is None:
            return " ".join(map(str, tokens))
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def batch(self, inputs: dict[str, Tensor], wanted: Tensor, **extra: Any) -> Batch:
        """`wanted` holds the token to predict at each position. Indexing it here spares the GPU a synchronisation."""
        positions = (wanted.flatten() != IGNORED).nonzero()[:, 0]
        return {"inputs": inputs, "positions": positions, "targets": wanted.flatten()[positions], **extra}

    def model_inputs(self, batch: Batch) -> dict[str, Any]:
        return {name: tensor.to(self.device) for name, tensor in batch["inputs"].items()} | {"use_cache": False}

    def _supervision(self, batch: Batch, smoothing: float = 0.0) -> Supervision:
        return Supervision(batch["positions"].to(self.device), batch["targets"].to(self.device), smoothing)

    def summed_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Tensor:
        wanted = self._supervision(batch, self.settings.label_smoothing_factor if training else 0.0)
        with rows_of(batch.get("row_lengths")):
            if self.tail is None:
                loss = full_logits_loss(caller, self.model, self.model_inputs(batch), wanted)
            else:
                loss = chunked_loss(caller, self.model, self.model_inputs(batch), wanted, self.tail)
        return loss.to(self.device)

    def probe_tokens(self, length: int, seed: int) -> list[int]:
        """Ordinary tokens, since special ones sit at either end of a vocabulary."""
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(self.vocabulary // 4, self.vocabulary // 2, (length,), generator=generator).tolist()

    @abstractmethod
    def probe_row(self, length: int) -> Row: ...

    @abstractmethod
    def adapt_generation(self, config: Any) -> None:
        """Make a generation config start and stop as the model is taught to. The model is saved with it."""

    @property
    def is_rounded_coarsely(self) -> bool:
        return self.settings.precision != "fp32" or bool(self.settings.forwarded.get("tf32"))

    def verify(self, model: Any, device: torch.device) -> list[str]:
        self.model, self.device = model, device
        self.adapt_generation(model.generation_config)
        rows = [self.probe_row(7), self.probe_row(4)]
        batch = self.collate(rows)
        labels = padded([row["labels"] for row in rows], IGNORED).to(device)
        own = model(**{name: tensor.to(device) for name, tensor in batch["inputs"].items()}, labels=labels)
        wanted = self._supervision(batch)
        expected = float(wanted.loss(wanted.pick(own.logits)))
        self._require_own_loss(own.loss, expected / len(wanted.targets))
        self._require_rows_apart(rows, expected)

        obstacle = self._try_chunking(batch, expected)
        if obstacle is None:
            return []
        self.tail = None
        return [f"The loss uses the full logits, which takes more memory: {obstacle}."]

    def _require_own_loss(self, own: Tensor, expected: float) -> None:
        if not own.isfinite():
            advice = "It overflows fp16; use --bf16 or fp32." if self.settings.fp16 else "Check its weights."
            raise UserError(f"The model's loss is {float(own)} before any training. {advice}")
        tolerance = 1e-2 if self.is_rounded_coarsely and self.source.config.is_encoder_decoder else 1e-5
        if abs(float(own) - expected) > tolerance * expected:
            raise UserError(
                f"The model's own loss ({float(own):.6g}) is not the cross-entropy of its logits ({expected:.6g}), so "
                "the result would depend on how rows are batched. Turn off any extra term in its config.json, such as "
                "output_router_logits."
            )

    def _require_rows_apart(self, rows: list[Row], together: float) -> None:
        alone = sum(float(self.summed_loss(self.model, self.collate([row]), training=False)) for row in rows)
        if not abs(alone - together) <= (5e-2 if self.is_rounded_coarsely else 1e-4) * together:
            raise UserError(
                "This model gives a row another loss beside other rows or padding than alone, so the result would "
                "depend on the strategy. Use another model, or try --attn_implementation eager."
            )

    def _try_chunking(self, batch: Batch, expected: float) -> str | None:
        head = self.model.get_output_embeddings()
        if type(head) is not nn.Linear:
            return "its output head is not a plain linear layer"
        # Recorded on another batch than it is tested on, so that nothing of one batch can be in it.
        self.tail = record_tail(self.model, head, self.model_inputs(self.collate([self.probe_row(3)])))
        if self.tail is None:
            return "what the model does after its output head cannot be done in chunks"
        try:
            found = float(self.summed_loss(self.model, batch, training=False))
        except (RuntimeError, IndexError, ValueError) as error:
            return f"the chunked loss failed ({first_line(error)})"
        if not abs(found - expected) <= (5e-3 if self.is_rounded_coarsely else 1e-5) * expected:
            return "the chunked loss differs from the model's own"
        return None

    def fast_paths(self) -> dict[str, bool]:
        return {"chunked_loss": self.tail is not None, "packed_rows": self.packs}

    def generate(self, prompts: list[list[int]], in_lockstep: bool, beams: int | None) -> list[list[int]]:
        """The new tokens for each prompt. Search is deterministic, unless the user's generation config samples."""
        config = copy.deepcopy(self.generation_config or self.model.generation_config)
        if self.generation_config is None:
            config.do_sample, config.temperature, config.top_k, config.top_p = False, None, None, None
        if self.generation_config is None or self.settings.generation_max_length or not config.max_new_tokens:
            config.max_new_tokens = self.max_new_tokens
        config.num_beams = beams or self.settings.generation_num_beams or config.num_beams
        config.update(pad_token_id=self.pad_id, use_cache=True, num_return_sequences=1, max_length=None)

        is_decoder = not self.source.config.is_encoder_decoder
        side = "left" if is_decoder else "right"
        fed = prompts or [self.probe_tokens(1, seed=0)]
        inputs = padded(fed, self.pad_id, side).to(self.device)
        output = self.model.generate(
            input_ids=inputs,
            attention_mask=padded([[1] * len(prompt) for prompt in fed], 0, side).to(self.device),
            generation_config=config,
            synced_gpus=in_lockstep,
        )
        stop = config.eos_token_id if config.eos_token_id is not None else self.model.generation_config.eos_token_id
        ends = set(stop if isinstance(stop, list) else [stop])
        new = output[: len(prompts), inputs.shape[1] if is_decoder else 1 :].tolist()
        return [tokens[: next((at for at, token in enumerate(tokens) if token in ends), None)] for tokens in new]

    def score(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        return rouge_and_bleu(predictions, references, self.settings.target_lang)


def padded(rows: list[list[int]], filler: int, side: str = "right") -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler, padding_side=side)


def _read_generation_config(name: str | None) -> Any:
    if name is None:
        return None
    path = Path(name)
    with loading("generation config", name):
        return GenerationConfig.from_pretrained(*((path.parent, path.name) if path.is_file() else (name,)))
