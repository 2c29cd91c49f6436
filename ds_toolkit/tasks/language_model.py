"""What the tasks that predict tokens share: the loss, its verification, generation and its scores."""

import copy
import logging
from abc import abstractmethod
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from ds_toolkit.batching.steps import Batch
from ds_toolkit.checks.comparison import FP32_TOLERANCE
from ds_toolkit.checks.probe import Probe
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.task_flags import TaskFlags
from ds_toolkit.data.examples import IGNORED, RowSchema, Tokens
from ds_toolkit.data.fields import Fields
from ds_toolkit.data.images import RowImage, moved, within
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.schemas.generative import recognise
from ds_toolkit.errors import UserError
from ds_toolkit.metrics.text import NAMES, text_scores
from ds_toolkit.models.load.lora import active_layer
from ds_toolkit.models.source import ModelSource, loading
from ds_toolkit.ops.cast_experts import experts_cast_once
from ds_toolkit.ops.loss.fused_loss import fusing_obstacle
from ds_toolkit.ops.loss.head_loss import Supervision, first_targets, summed_loss
from ds_toolkit.ops.loss.logit_transform import TailStep, record_tail
from ds_toolkit.tasks.base import NO_LIMIT, USUAL_LENGTH, Loss, Obstacles
from ds_toolkit.tasks.generated import Generated
from ds_toolkit.tasks.packed import PackedTask
from ds_toolkit.tasks.prompted import PromptedTask
from ds_toolkit.tasks.text import padded

logger = logging.getLogger(__name__)

_USUAL_NEW_TOKENS = 256
# The relative difference that fp32 explains between two losses from the same states.
_LOSS_TOLERANCE = 1e-5


class LanguageModelFlags(TaskFlags):
    accepts: ClassVar[tuple[str, ...]] = (
        *("max_target_length", "source_lang", "target_lang", "chat_template", "sample_prompt", "sample_every"),
        *("predict_with_generate", "generation_max_length", "generation_num_beams", "generation_config"),
    )


class LanguageModelTask(PackedTask, PromptedTask):
    """A task that predicts tokens."""

    generates = True
    loss_metrics: ClassVar[tuple[str, ...]] = ("mean_token_accuracy",)
    flags_class: ClassVar[type[TaskFlags]] = LanguageModelFlags
    # A prompt of this many tokens leaves room for `max_new_tokens`.
    max_prompt_length: int
    # Generation reads a prompt of this many tokens whole, and of a longer one `max_prompt_length`.
    longest_whole_prompt: int

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        super().__init__(source, settings)
        self.max_new_tokens = self.length_of("generation_max_length", settings.max_target_length or _USUAL_NEW_TOKENS)
        self.generation_config = _read_generation_config(settings.generation_config)
        # None where the head cannot be chunked.
        self.tail: list[TailStep] | None = None

    @property
    def score_names(self) -> tuple[str, ...]:
        return NAMES if self.settings.predict_with_generate else ()

    def longest_independent_prompt(self, new_tokens: int | None = None) -> int:
        """A decoder's batch ends when one text fills its positions.

        LongRoPE also changes a batch's frequencies once one text passes the model's original length.
        """
        if self.source.config.is_encoder_decoder:
            return NO_LIMIT
        rope = getattr(self.source.config.get_text_config(), "rope_parameters", None) or {}
        original = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
        new_tokens = new_tokens or max(self.max_new_tokens, getattr(self.generation_config, "max_new_tokens", 0) or 0)
        return int((original or self.source.position_limit or NO_LIMIT) - new_tokens)

    def make_room_for_answers(self, longest: int) -> None:
        """Let generation write an answer of this many tokens, unless a flag bounds it."""
        if not (self.settings.generation_max_length or self.settings.max_target_length):
            self.max_new_tokens = max(self.max_new_tokens, min(longest, USUAL_LENGTH))

    def room_after(self, prompt_length: int) -> int:
        """The new tokens that the model has positions for."""
        return NO_LIMIT

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        needs_targets = split != "test"
        settings = self.stored_format.naming_columns(self.settings, fields, needs_targets)
        shape = recognise(fields, settings, source, needs_targets)
        if settings is self.settings or shape.is_pair or shape.is_chat:
            return shape
        # The model's column makes documents of these rows, which must not hide their answers.
        try:
            return recognise(fields, self.settings, source, needs_targets)
        except UserError:
            if self.stored_format.has_prompts and not settings.dataset_text_field:
                raise
            return shape

    def batch(self, inputs: dict[str, Tensor], wanted: Tensor, **extra: Any) -> Batch:
        """Make a batch from inputs and targets.

        `wanted` holds the token to predict at each position. Indexing it here spares the GPU a synchronisation.
        """
        positions = (wanted.flatten() != IGNORED).nonzero()[:, 0]
        return {"inputs": inputs, "positions": positions, "targets": wanted.flatten()[positions], **extra}

    def supervision(self, batch: Batch, smoothing: float = 0.0) -> Supervision:
        counts = batch["counts"].to(self.device) if "counts" in batch else None
        return Supervision(batch["positions"].to(self.device), batch["targets"].to(self.device), smoothing, counts)

    @abstractmethod
    def collate_plain(self, rows: list[Row]) -> Batch: ...

    def collate(self, rows: list[Row]) -> Batch:
        return self.collate_plain(rows)

    def plain_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Loss:
        smoothing = self.settings.label_smoothing_factor if training else 0.0
        return self.loss_at(caller, batch, self.supervision(batch, smoothing))

    def compute_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Loss:
        return self.plain_loss(caller, batch, training=training)

    def loss_at(self, caller: nn.Module, batch: Batch, wanted: Supervision) -> Loss:
        """Run the batch, and sum the loss over these positions."""
        with self.attending(batch):
            loss = summed_loss(caller, self.model, self.model_inputs(batch), wanted, self.tail)
        if shard := self.shard_of(batch):
            own = torch.stack([loss.double(), sum(wanted.hits or (), loss.new_zeros((), dtype=torch.float64))])
            loss, all_hits = shard.total(own)
            return Loss(loss.float(), {"mean_token_accuracy": all_hits} if wanted.hits is not None else {})
        # Of a pipeline's stages, only the one with the head has seen logits.
        hits = {"mean_token_accuracy": torch.stack(wanted.hits).sum().to(self.device)} if wanted.hits else {}
        return Loss(loss.to(self.device), hits)

    def probe_batch(self, rows: int, source: int, target: int) -> Batch:
        unbounded = copy.copy(self)
        unbounded.max_length = unbounded.max_target_length = source + target
        row = unbounded.encode(Tokens(self.probe_tokens(source, 0), self.probe_tokens(target, 0) or None))
        return self.collate([row] * rows)

    def probe_states(self, lengths: list[int]) -> Tensor:
        return self._head_inputs([*map(self.probe_row, lengths)])

    def _head_inputs(self, rows: list[Row]) -> Tensor:
        return self.head_states(self.collate_plain(rows))

    def head_states(self, batch: Batch) -> Tensor:
        """The last states, as the head is given them. Not every model calls its body as one module."""
        head, seen = self.model.get_output_embeddings(), list[Tensor]()
        with head.register_forward_pre_hook(lambda _head, arguments: seen.append(arguments[0])):
            self.plain_loss(self.model, first_targets(batch, 1), training=False)
        return seen[0]

    @abstractmethod
    def adapt_generation(self, config: Any) -> None:
        """Make a generation config start and stop as the model is taught to. The model is saved with it."""

    def verify(self, model: Any, device: torch.device) -> None:
        self.packs = False
        super().verify(model, device)
        self.adapt_generation(model.generation_config)
        rows = [self.probe_row(7), self.probe_row(4)]
        batch = self.collate_plain(rows)
        wanted, own = self.supervision(batch), self._own_outputs(rows)
        logits = wanted.pick(own.logits.detach())
        self._require_own_loss(own.loss.detach(), float(wanted.loss(logits)) / len(wanted.targets))
        self.require_rows_apart(
            rows,
            together=lambda rows: wanted.pick(self._own_outputs(rows).logits),
            alone=lambda row: self._learnt_logits(self.collate_plain([row])),
            closeness=partial(_give_one_loss, wanted),
            outputs=logits,
        )

        self.obstacles["chunked_loss"] = obstacle = self._try_chunking(batch, wanted.loss(logits))
        if obstacle:
            self.tail = None
            logger.info(f"The loss uses the full logits, which takes more memory: {obstacle}.")

    def fast_paths(self) -> Obstacles:
        unchunked = "the loss is not chunked" if self.tail is None else None
        return super().fast_paths() | {"fused_loss": unchunked or fusing_obstacle(self.device)}

    def _own_outputs(self, rows: list[Row]) -> Any:
        """Call the model as its users do, with labels. Its logits are fp32, so that it computes its loss in fp32."""
        inputs = self.collate_plain(rows)["inputs"] | {"labels": padded([row["labels"] for row in rows], IGNORED)}
        head = self.model.get_output_embeddings()
        with head.register_forward_hook(lambda _head, _inputs, logits: logits.float()):
            return self.model(**{name: tensor.to(self.device) for name, tensor in inputs.items()})

    def _learnt_logits(self, batch: Batch) -> Tensor:
        """The model's logits at the learnt positions of a padded batch."""
        return self.supervision(batch).pick(self.model(**self.model_inputs(batch)).logits)

    def _require_own_loss(self, own: Tensor, expected: float) -> None:
        if not own.isfinite():
            advice = "It overflows fp16; run without --fp16." if self.settings.fp16 else "Check its weights."
            raise UserError(f"The model's loss is {float(own)} before any training. {advice}")
        if abs(float(own) - expected) > _LOSS_TOLERANCE * expected:
            raise UserError(
                f"The model's own loss ({float(own):.6g}) is not the cross-entropy of its logits ({expected:.6g}), so "
                "the result would depend on how rows are batched. Turn off any extra term in its config.json."
            )

    def _try_chunking(self, batch: Batch, own_loss: Tensor) -> str | None:
        head = self.model.get_output_embeddings()
        if type(active_layer(head)) is not nn.Linear:
            return "its output head is not a plain linear layer"
        # Recorded on another batch than it is tested on, so that nothing of one batch can be in it.
        self.tail = record_tail(self.model, head, self.model_inputs(self.collate_plain([self.probe_row(3)])))
        if self.tail is None:
            return "what the model does after its output head cannot be done in chunks"
        wanted = self.supervision(batch)
        # Both passes run the body on the same batch, so the rounding that counts is the head's.
        full = Probe(lambda: wanted.loss(self._learnt_logits(batch)), own_loss, jittered_module=head)
        chunked = Probe(lambda: self.plain_loss(self.model, batch, training=False).total, jittered_module=head)
        if not self.comparison.agree(chunked.part(lambda loss: loss.to(own_loss.device)), full, _is_same_loss):
            return "the chunked loss differs from the model's own"
        return None

    def search_config(self, beams: int | None = None) -> Any:
        """The generation config for evaluation, where search is deterministic unless the user's config samples."""
        config = copy.deepcopy(self.generation_config or self.model.generation_config)
        if self.generation_config is None:
            config.do_sample, config.temperature, config.top_k, config.top_p = False, None, None, None
        if self.generation_config is None or self.settings.generation_max_length or not config.max_new_tokens:
            config.max_new_tokens = self.max_new_tokens
        config.num_beams = beams or self.settings.generation_num_beams or config.num_beams
        config.num_return_sequences = 1
        return config

    def predict(self, rows: list[Row], *, synced_gpus: bool, beams: int | None = None) -> list[Any]:
        outputs = self.generate(rows, self.search_config(beams), synced_gpus)
        return [output._replace(text=output.text.strip()) for output in outputs]

    def present(self, prediction: Generated) -> dict[str, Any]:
        return {"prediction": prediction.text, "finish_reason": prediction.finish_reason}

    def generate(self, rows: list[Row], config: Any, synced_gpus: bool, **options: Any) -> list[Generated]:
        """The new text of each sequence that the config asks for. `options` go to transformers."""
        ends = end_tokens(config) or end_tokens(self.model.generation_config)
        # A row that ends at a stop string has no end token, unless what fills it up is one.
        filler = ends[0] if ends else self.pad_id
        config.update(pad_token_id=filler, use_cache=True, max_length=None, return_dict_in_generate=False)
        is_decoder = not self.source.config.is_encoder_decoder
        side = "left" if is_decoder else "right"
        prompts, images = map(list, zip(*map(self._prompt_of, rows), strict=True)) if rows else ([], [])
        fed = prompts or [self.probe_tokens(1, seed=0)]
        config.max_new_tokens = min(config.max_new_tokens, self.room_after(max(map(len, fed))))
        if self.images and synced_gpus and not any(images):
            # The other ranks may run the tower, whose weights all must gather.
            fed, images = [*fed, self.images.blank_row["input_ids"]], [self.images.blank_row["images"]]
        mask = padded([[1] * len(prompt) for prompt in fed], 0, side)
        # Rows are padded with a token of their own, since a repetition penalty counts padding too.
        features = self.images.feature_tokens if self.images else ()
        own = [[next((token for token in prompt if token not in features), self.pad_id)] for prompt in fed]
        inputs = padded(fed, 0, side).where(mask.bool(), torch.tensor(own))
        if self.images and any(images):
            options |= self.pixel_inputs(self.images.pixels(images))
            options |= {name: each.to(self.device) for name, each in self.images.token_types(inputs).items()}
        with experts_cast_once(self.model):
            output = self.model.generate(
                input_ids=inputs.to(self.device),
                attention_mask=mask.to(self.device),
                generation_config=config,
                synced_gpus=synced_gpus,
                **options,
            )
        new = output[: len(output) // len(fed) * len(prompts), inputs.shape[1] if is_decoder else 1 :].tolist()
        return [Generated.of(tokens, ends, config, self.model.generation_config, self.decode) for tokens in new]

    def _prompt_of(self, row: Row) -> tuple[list[int], list[RowImage]]:
        """A row's prompt with its images. One that is too long loses its middle, and any image that lies partly there.

        Its start has the system prompt or the instruction, and its end has the question and the template's cue.
        """
        size, images = row["prompt_size"], row.get("images", [])
        tokens = row["input_ids"][:size] + (row.get("prompt_end") or [])
        if len(tokens) <= self.longest_whole_prompt:
            return tokens, within(images, 0, size)
        head = self.max_prompt_length // 2
        tail = len(tokens) - (self.max_prompt_length - head)
        head = min([head, *(each["start"] for each in images if each["end"] > head)])
        tail = max([tail, *(each["end"] for each in images if each["start"] < tail)])
        return tokens[:head] + tokens[tail:], within(images, 0, head) + moved(within(images, tail, size), head)

    def score(self, predictions: list[Any], rows: Rows) -> dict[str, float]:
        pairs = [pair for pair in zip(predictions, rows.values("reference"), strict=True) if pair[1] is not None]
        if not pairs:
            return {}
        return text_scores([pair[0].text for pair in pairs], [pair[1] for pair in pairs], self.settings.target_lang)


def _give_one_loss(wanted: Supervision, batched: Tensor, alone: Tensor) -> bool:
    """Whether two sets of logits give the same loss, to fp32's tolerance."""
    loss = wanted.loss(batched)
    return bool(abs(wanted.loss(alone) - loss) <= FP32_TOLERANCE * loss.clamp(min=1))


def _is_same_loss(found: Tensor, expected: Tensor) -> bool:
    return bool(abs(found - expected) <= _LOSS_TOLERANCE * expected)


def end_tokens(config: Any) -> list[int]:
    """The tokens at which a generation config stops."""
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    return [token for token in ends if token is not None]


def _read_generation_config(name: str | None) -> Any:
    if name is None:
        return None
    path = Path(name)
    with loading("generation config", name):
        return GenerationConfig.from_pretrained(*((path.parent, path.name) if path.is_file() else (name,)))
