"""What the tasks on a decoder share: chats as sequences, and those in a pack with their common prefixes once."""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from itertools import groupby
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ds_toolkit.batching.steps import Batch
from ds_toolkit.checks.probe import Probe
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import IGNORED, RowSchema, Tokens
from ds_toolkit.data.images import RowImage, within
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.errors import UserError
from ds_toolkit.models.inspect.noise import draws_noise
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.attention.packing import lay_out, rows_of, sharing_obstacle
from ds_toolkit.ops.attention.ulysses import splitting_error
from ds_toolkit.tasks.base import NO_LIMIT, Obstacles
from ds_toolkit.tasks.packed import NOT_PACKED, PackedTask
from ds_toolkit.tasks.prompted import PromptedTask
from ds_toolkit.tasks.text import LEARNT
from ds_toolkit.tokenize.chat_template import PLAIN_TEMPLATE
from ds_toolkit.tokenize.sequences import SequenceEncoder
from ds_toolkit.tokenize.served_template import for_plain_prompts

logger = logging.getLogger(__name__)

_SPLIT_PROBE = 12


class DecoderTask(PackedTask, PromptedTask):
    """A task on a model whose tokens see only those before them."""

    can_share = can_split_tokens = True
    # Whether training on chats gives a model that was prompted with plain text a chat format.
    teaches_turns: ClassVar[bool] = False

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        super().__init__(source, settings)
        self.obstacles["shared_prefixes"] = NOT_PACKED
        self.max_length = self.length_of("max_length", NO_LIMIT)
        self.sequences = SequenceEncoder(self)

    def past_positions(self, rows: Rows) -> NDArray[np.bool_]:
        return (rows.column("tokens_cut") > 0) & (self.settings.max_length is None)

    def ensure_template(self, shape: RowSchema) -> None:
        """Give the tokenizer a template that writes the model's plain prompts, or else a simple one if it has none."""
        settings, stored = self.settings, self.stored_format
        is_replaced = settings.apply_chat_template or (settings.do_train and self.teaches_turns)
        if shape.is_chat and stored.is_plain and not is_replaced:
            # As a server does, with the saved template. The encoder adds the prefix.
            self.tokenizer.chat_template = for_plain_prompts(self.tokenizer, "", stored.prompt_kind == "source")
            self.sequences = SequenceEncoder(self)
        # Prompting through a template that the model has never seen would be a mistake.
        may_make_up = self.settings.do_train or not shape.is_pair
        if shape.is_chat and not self.tokenizer.chat_template and may_make_up:
            self.tokenizer.chat_template = PLAIN_TEMPLATE
            logger.info(
                'The tokenizer has no chat template, so turns are headed "User:" and "Assistant:". The saved model '
                "keeps that template; give another with --chat_template."
            )

    def show_sequence(self, row: Row) -> str:
        # By token: whether it is learnt, or which image it belongs to.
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

    def idle_row(self) -> Row:
        """A sequence from which nothing is learnt, for a rank that has no rows."""
        return self.probe_row(2) | {"input_ids": [self.pad_id] * 2, "labels": [IGNORED] * 2}

    def with_an_image(self, sequences: list[Row]) -> list[Row]:
        """The sequences, and a row with a blank image and nothing to learn if they need an image and have none."""
        if not (self.images and self.needs_image_in_each_batch) or any(each.get("images") for each in sequences):
            return sequences
        return [*sequences, self.images.blank_row, *[self.idle_row()] * (self.sequences_per_row - 1)]

    def laid_out(self, sequences: Sequence[Row]) -> tuple[Batch, NDArray[np.int64]]:
        """The sequences packed or padded, and the place of each of their tokens in this rank's flattened input."""
        batch, places = self._tokens_laid_out(sequences)
        unshared = [within(each.get("images", []), each.get("shared", 0), each["source_size"]) for each in sequences]
        self.add_images(batch, unshared)
        return batch, places

    def add_images(self, batch: Batch, by_row: list[list[RowImage]]) -> None:
        """Give a batch the pixels of the images whose tokens it has."""
        if self.images and any(by_row):
            batch["inputs"] |= self.images.token_types(batch["inputs"]["input_ids"])
            batch["pixels"] = self.images.pixels(by_row)

    def _tokens_laid_out(self, sequences: Sequence[Row]) -> tuple[Batch, NDArray[np.int64]]:
        tokens, shared = [each["input_ids"] for each in sequences], [each.get("shared", 0) for each in sequences]
        if not self.packs:
            inputs = self.padded_inputs(tokens)
            return {"inputs": inputs}, np.flatnonzero(inputs["attention_mask"].numpy())
        if not (shard := self.sequence_shard):
            inputs, pack, places = lay_out(tokens, shared)
            return {"inputs": inputs, "pack": pack}, places
        # A row of its own makes the ranks' parts equally long.
        count = sum(map(len, tokens))
        filler = [self.pad_id] * ((sum(shared) - count) % shard.size)
        inputs, pack, places = lay_out([*tokens, filler], [*shared, 0])
        inputs = {name: shard.own_part(each) for name, each in inputs.items()}
        return {"inputs": inputs, "pack": pack}, shard.own_places(places[:count], inputs["input_ids"].shape[1])

    def probe_states(self, lengths: list[int]) -> Tensor:
        states = super().probe_states(lengths)
        if not (self.packs and self.sequence_shard):
            return states
        return self.sequence_shard.joined(states)[:, : sum(self.probe_row(each)["source_size"] for each in lengths)]

    def require_causal(self) -> None:
        _, other, second = self._probes()
        probes = (self._alone(row).part(lambda outputs: outputs[:3]) for row in (second, second[:3] + other[:2]))
        if not self.comparison.is_independent(*probes):
            raise UserError("This model sees later tokens, so it cannot learn to predict them. Use a decoder model.")

    def verify_layouts(self) -> None:
        """Pack rows and share their prefixes from now on, as far as each is exact."""
        self.verify_packing()
        if self.packs:
            self.obstacles["shared_prefixes"] = self._sharing_fault()
            if self.device.type == "cuda" and (slower := self.fast_paths()["packed_attention"]):
                logger.info(f"Attention runs without the variable-length kernel: {slower}.")
        if self.settings.share_prefixes and (obstacle := self.obstacles["shared_prefixes"]):
            logger.info(f"No prefixes are shared: {obstacle}.")
        if self.sequence_shard and (obstacle := sharing_obstacle(self.model) or self._splitting_fault()):
            raise splitting_error(obstacle)

    def verify_lengths(self, longest: int, tokens: int) -> None:
        if self.sequence_shard and longest > self._longest_verified:
            last_position = min(longest, self.max_length) - 1
            # Only an input of the row's whole length would show Llama 4's scale.
            if self.scales_by_place(longest) or self._splitting_fault(last_position):
                raise splitting_error(f"at {longest:,} tokens, it treats each by the length of its rank's part")
        super().verify_lengths(longest, tokens)

    def _splitting_fault(self, last_position: int = 0) -> str | None:
        """Compare a short row, split over the group, with the same row whole. Its last token may stand far out."""
        shard = self.sequence_shard
        assert shard
        length = max(3 * shard.size, _SPLIT_PROBE - _SPLIT_PROBE % shard.size)
        inputs, pack, _ = lay_out([self.probe_tokens(length, seed=4)], [0])
        inputs["position_ids"][0, -1] = max(last_position, length - 1)

        def whole() -> Tensor:
            with rows_of(self.model, pack, self.attention_obstacles):
                return self.token_outputs(inputs)

        def split() -> Tensor:
            with rows_of(self.model, pack, self.attention_obstacles, shard):
                own = self.token_outputs({name: shard.own_part(each) for name, each in inputs.items()})
            return shard.joined(own[None])[0]

        is_same = self.comparison.agree(Probe(split), Probe(whole))
        if is_same and self.settings.is_rounded_coarsely and not last_position:
            # Such a layer also runs on from one branch into the next, which shows even if the noise is larger.
            is_same = self.comparison.is_independent(*self._branches()[:2])
        if not is_same:
            return "some layer other than attention looks at earlier tokens"
        return None

    def _packing_fault(self) -> str | None:
        first, other, second = self._probes()
        packed, repacked = (self._last_in_pack([lead, second], [0, 0]) for lead in (first, other))
        return self._fault_among(packed, repacked, self._alone(second))

    def _probes(self) -> tuple[list[int], list[int], list[int]]:
        return self.probe_tokens(6, seed=1), self.probe_tokens(6, seed=2), self.probe_tokens(5, seed=3)

    def _sharing_fault(self) -> str | None:
        if self.settings.share_prefixes is False:
            return "--share_prefixes is off"
        if obstacle := sharing_obstacle(self.model):
            return obstacle
        # A layer that starts afresh where positions do would keep packed rows apart, and still run on into a branch.
        if self._fault_among(*self._branches()):
            return "a row would not get its own result after a shared prefix"
        return None

    def _branches(self) -> tuple[Probe, Probe, Probe]:
        """A row that shares its prefix with one row, with another of the same length, and with none."""
        first, other, second = self._probes()
        row = first[:3] + second
        branch, beside_other = (self._last_in_pack([first[:3] + rest, row], [0, 3]) for rest in (first, other))
        return branch, beside_other, self._alone(row)

    def _alone(self, row: list[int]) -> Probe:
        return Probe(lambda: self.token_outputs({"input_ids": torch.tensor([row])}))

    def _last_in_pack(self, rows: list[list[int]], shared: list[int]) -> Probe:
        inputs, pack, places = lay_out(rows, shared)

        def run() -> Tensor:
            with rows_of(self.model, pack, self.attention_obstacles):
                return self.token_outputs(inputs)[places[-len(rows[-1]) :].tolist()]

        return Probe(run)

    @abstractmethod
    def token_outputs(self, inputs: dict[str, Tensor]) -> Tensor:
        """What the model makes of each token of one sequence."""

    def draws_noise(self) -> bool:
        if not self.is_deterministic and (self.obstacles["shared_prefixes"] or self.settings.share_prefixes):
            return False
        batch = self.collate_plain([self.probe_row(4)])
        return draws_noise(self.model, lambda: self.plain_loss(self.model, batch, training=False))

    def shares(self, training: bool) -> bool:
        return self.packs and not self.obstacles["shared_prefixes"] and not (training and self.is_noisy)

    def fast_paths(self) -> Obstacles:
        obstacle = self.obstacles["shared_prefixes"] if self.packs else NOT_PACKED
        noise = "rows would share their dropout or other noise" if self.is_noisy else None
        return super().fast_paths() | {"shared_prefixes": obstacle or noise}
