"""Generates and scores text for evaluation and prediction, and lists the flags of the tasks that generate text."""

import copy
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from transformers import GenerationConfig

from ds_toolkit.batching.collate import padded
from ds_toolkit.config.task_flags import TaskFlags
from ds_toolkit.data.images import RowImage, moved, within
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.errors import UserError
from ds_toolkit.metrics.scorer import Scorer
from ds_toolkit.models.source import loading
from ds_toolkit.ops.cast_weights import weights_cast_once
from ds_toolkit.ops.decoding.draws import SeededSampling
from ds_toolkit.ops.decoding.in_step import in_step_with_other_ranks
from ds_toolkit.ops.decoding.requests import Group, Rules
from ds_toolkit.ops.decoding.sampler import SharedCacheSampler
from ds_toolkit.tasks.parts.answer_scores import AnswerScores
from ds_toolkit.tasks.parts.decoding_rules import WARPER_KEYS, completed_config, needs_generate, rules_of, warpers_of
from ds_toolkit.tasks.parts.generated import Generated
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.predictor import BasePredictor
from ds_toolkit.tokenize.decoder import end_tokens
from ds_toolkit.tokenize.encoder import NO_LIMIT, USUAL_LENGTH, Encoder

_USUAL_NEW_TOKENS = 256


class LanguageModelFlags(TaskFlags):
    """Lists the general flags, such as --generation_num_beams, that the tasks which generate text accept."""

    accepts: ClassVar[tuple[str, ...]] = (
        *("max_target_length", "source_lang", "target_lang", "chat_template", "sample_prompt", "sample_every"),
        *("predict_with_generate", "generation_max_length", "generation_num_beams", "generation_config", "metrics"),
    )


class DecoderFlags(LanguageModelFlags):
    """Lists the general flags, such as --system_prompt, that the tasks which generate text with a decoder accept."""

    accepts: ClassVar[tuple[str, ...]] = (
        *LanguageModelFlags.accepts,
        *("apply_chat_template", "system_prompt", "chat_template_kwargs", "share_prefixes"),
    )


class TextGenerator(BasePredictor):
    """Generates an answer to each row's prompt, and scores the generated answer against the row's reference answer."""

    def __init__(self, encoder: Encoder, answer_length: int | None = None) -> None:
        """Choose the length limits of prompts and answers. `answer_length`, if given, overrides `max_new_tokens`."""
        self.encoder, self.settings, self._answer_length = encoder, encoder.settings, answer_length
        self.is_decoder = not encoder.source.config.is_encoder_decoder
        # The position limit for a prompt and its answer together. An encoder-decoder has none, because it has separate
        # positions for each.
        self._positions = (encoder.source.position_limit if self.is_decoder else None) or NO_LIMIT
        usual = self.settings.max_target_length or _USUAL_NEW_TOKENS
        self._set_lengths(encoder.length_of("generation_max_length", usual))
        self.generation_config = _read_generation_config(self.settings.generation_config)
        self.scores = AnswerScores(encoder)

    def _set_lengths(self, new_tokens: int) -> None:
        """Divide the model's context length between the prompt and an answer of up to `new_tokens` tokens.

        This sets three limits. `max_new_tokens` limits the answer. `longest_whole_prompt` is the length above which a
        prompt is truncated. `max_prompt_length` is the length that a truncated prompt is left with.
        """
        is_given, max_length = bool(self.settings.generation_max_length), self.encoder.max_length
        self.max_new_tokens = new_tokens if is_given else min(new_tokens, self._positions // 2)
        self.max_prompt_length = min(self._positions - self.max_new_tokens, max_length)
        if self.max_prompt_length < 1:
            raise UserError(
                f"--generation_max_length takes all {self._positions} positions, and leaves no prompt. Lower it."
            )
        # A prompt is cut to make room for its answer only if a flag asks for that room.
        self.longest_whole_prompt = self.max_prompt_length if is_given else min(self._positions - 1, max_length)
        if self._answer_length:
            self.max_new_tokens, self.max_prompt_length = self._answer_length, max(1, max_length - self._answer_length)

    def make_room_for_answers(self, longest: int) -> None:
        """Increase `max_new_tokens` so that an answer of `longest` tokens fits.

        Do nothing if --generation_max_length or --max_target_length is set.
        """
        if not (self.settings.generation_max_length or self.settings.max_target_length):
            longest = min(longest, self.encoder.longest_target() or longest, USUAL_LENGTH)
            self._set_lengths(max(self.max_new_tokens, longest))

    def longest_independent_prompt(self, new_tokens: int | None = None) -> int:
        """Return the length of the longest prompt that can share a batch without changing the other prompts' answers.

        A longer prompt can affect the other prompts in two ways. A decoder stops generating for the whole batch when
        one text fills the context length. And LongRoPE changes the rotary frequencies of the whole batch once one text
        exceeds the model's original context length.
        """
        if not self.is_decoder:
            return NO_LIMIT
        rope = getattr(self.encoder.source.config.get_text_config(), "rope_parameters", None) or {}
        original = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
        new_tokens = new_tokens or max(self.max_new_tokens, getattr(self.generation_config, "max_new_tokens", 0) or 0)
        return int((original or self._positions) - new_tokens)

    def predict(self, model: LoadedModel, rows: list[Row], synced_gpus: bool, beams: int | None = None) -> list[Any]:
        # The search is deterministic, unless the user's own generation config samples.
        config = copy.deepcopy(self.generation_config or model.module.generation_config)
        if self.generation_config is None:
            config.do_sample, config.temperature, config.top_k, config.top_p = False, None, None, None
        if self.generation_config is None or self.settings.generation_max_length or not config.max_new_tokens:
            config.max_new_tokens = self.max_new_tokens
        config.num_beams = beams or self.settings.generation_num_beams or config.num_beams
        config.num_return_sequences = 1
        return [output._replace(text=output.text.strip()) for output in self.generate(model, rows, config, synced_gpus)]

    def uses_sampler(self, model: LoadedModel, config: Any) -> bool:
        """Whether the sampler generates with this config. If not, transformers' `generate` does."""
        return model.paths.shares_cache and not needs_generate(completed_config(config, model.module.generation_config))

    def generate(
        self,
        model: LoadedModel,
        rows: list[Row],
        config: Any,
        synced_gpus: bool,
        seeds: list[int] | None = None,
        streamer: Any = None,
        slots: int | None = None,
    ) -> list[Generated]:
        """Generate from the rows' prompts with the generation `config`, and return each output's new text.

        If the config samples, each row has one of the `seeds`. By default they are drawn from torch's random state. The
        sampler decodes `slots` rows at a time, by default all of them.
        """
        encoder, own_config = self.encoder, model.module.generation_config
        prompts, images = map(list, zip(*map(self._prompt_of, rows), strict=True)) if rows else ([], [])
        fed = prompts or [encoder.probe_tokens(1, seed=0)]
        config.max_new_tokens = min(config.max_new_tokens, self._positions - max(map(len, fed)))
        config = completed_config(config, own_config)
        if not seeds:
            seeds = torch.randint(2**62, (len(fed),)).tolist() if config.do_sample else [0] * len(fed)
        if self.uses_sampler(model, config):
            groups = [Group(prompt, [seed], config.max_new_tokens) for prompt, seed in zip(fed, seeds, strict=True)]
            new = self._by_sampler(model, groups, config, synced_gpus, streamer, slots or len(fed))
        else:
            new = self._by_transformers(model, fed, images, seeds, config, synced_gpus, streamer)
        count, ends = len(prompts) * config.num_return_sequences, end_tokens(config)
        return [Generated.of(sequence, ends, config, own_config, encoder.decode) for sequence in new[:count]]

    def _by_sampler(
        self, model: LoadedModel, groups: list[Group], config: Any, synced_gpus: bool, streamer: Any, slots: int
    ) -> list[list[int]]:
        rules = rules_of(config, self.encoder.source.tokenizer, model.device)
        sampler = SharedCacheSampler(
            model.module,
            model.device,
            rules,
            slots,
            replays=model.replays_decoding,
            on_tokens=streamer and streamer.put,
        )
        # Rows with the same prompt form one group, so that the prompt is read and stored once.
        joined = [
            group._replace(seeds=[member.seeds[0] for member in members])
            for group, members in groupby(groups, lambda group: group._replace(seeds=[]))
        ]
        if streamer:
            streamer.put(torch.tensor(groups[0].prompt))
        in_step = in_step_with_other_ranks(model.module, model.device, groups[0].prompt[0])
        with in_step if synced_gpus else nullcontext():
            completions = sampler.sample(joined)
        if streamer:
            streamer.end()
        return [completion.tokens for completion in completions]

    def _by_transformers(
        self,
        model: LoadedModel,
        prompts: list[list[int]],
        images: list[list[RowImage]],
        seeds: list[int],
        config: Any,
        synced_gpus: bool,
        streamer: Any,
    ) -> list[list[int]]:
        encoder, vision = self.encoder, self.encoder.images
        options: dict[str, Any] = {"tokenizer": encoder.tokenizer} if config.stop_strings else {}
        if config.do_sample and config.num_beams == 1:
            options["logits_processor"] = [
                SeededSampling(Rules((), processors=warpers_of(config, model.device)), seeds)
            ]
            config.do_sample = False
        if not config.do_sample:
            vars(config).update(dict.fromkeys(WARPER_KEYS))
        # Pad finished rows with an end token, because a row that ends at a stop string has no end token of its own.
        filler = next(iter(end_tokens(config)), encoder.pad_id)
        config.update(pad_token_id=filler, use_cache=True, max_length=None, return_dict_in_generate=False)
        if vision and synced_gpus and not any(images):
            # Add a dummy image, because other ranks may run the vision tower and all ranks must gather its weights
            # together.
            prompts, images = [*prompts, vision.blank_row["input_ids"]], [vision.blank_row["images"]]
        side = "left" if self.is_decoder else "right"
        mask = padded([[1] * len(prompt) for prompt in prompts], 0, side)
        # Each row is padded with one of its own tokens, since a repetition penalty counts padding too.
        features = vision.feature_tokens if vision else ()
        own = [[next((token for token in prompt if token not in features), encoder.pad_id)] for prompt in prompts]
        tokens = padded(prompts, 0, side).where(mask.bool(), torch.tensor(own))
        options |= model.on_device({"input_ids": tokens, "attention_mask": mask})
        if vision and any(images):
            options |= model.pixel_inputs(vision.pixels(images)) | model.on_device(vision.token_types(tokens))
        with weights_cast_once(model.module):
            output = model.module.generate(
                generation_config=config, synced_gpus=synced_gpus, streamer=streamer, **options
            )
        return output[:, tokens.shape[1] if self.is_decoder else 1 :].tolist()  # type: ignore[no-any-return]

    def _prompt_of(self, row: Row) -> tuple[list[int], list[RowImage]]:
        """Return the tokens and the images of a row's prompt.

        A prompt that is too long loses its middle, including any images there. The middle is cut because the start
        usually holds the system prompt or the instruction, and the end holds the question.
        """
        size, images = row["prompt_size"], row.get("images", [])
        tokens = row["input_ids"][:size] + (row.get("prompt_end") or [])
        if len(tokens) <= self.longest_whole_prompt:
            return tokens, within(images, 0, size)
        gap_start = self.max_prompt_length // 2
        gap_end = len(tokens) - (self.max_prompt_length - gap_start)
        gap_start = min([gap_start, *(image["start"] for image in images if image["end"] > gap_start)])
        gap_end = max([gap_end, *(image["end"] for image in images if image["start"] < gap_end)])
        kept = within(images, 0, gap_start) + moved(within(images, gap_end, size), gap_start)
        return tokens[:gap_start] + tokens[gap_end:], kept

    @property
    def score_names(self) -> tuple[str, ...]:
        return self.scores.names if self.settings.predict_with_generate else ()

    def review(self, rows: Rows, split: str) -> None:
        self.scores.review(rows, split)

    def score(self, predictions: list[Any], rows: Rows) -> dict[str, float]:
        return self.scorer(predictions, rows)(np.arange(len(rows)))

    def scorer(self, predictions: list[Any], rows: Rows) -> Scorer:
        return self.scores.scorer([prediction.text for prediction in predictions], rows)

    def confusions(self, predictions: list[Any], rows: Rows) -> list[tuple[str, str, int]]:
        return self.scores.confusions([prediction.text for prediction in predictions], rows)

    def present(self, prediction: Generated) -> dict[str, Any]:
        return {"prediction": prediction.text, "finish_reason": prediction.finish_reason}


def _read_generation_config(name: str | None) -> Any:
    if name is None:
        return None
    path = Path(name)
    with loading("generation config", name):
        return GenerationConfig.from_pretrained(*((path.parent, path.name) if path.is_file() else (name,)))
