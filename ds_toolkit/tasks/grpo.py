"""Group relative policy optimisation (Shao et al. 2024), with its losses as TRL defines them."""

import json
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ds_toolkit.batching.steps import Batch
from ds_toolkit.checks.probe import Probe
from ds_toolkit.config.facts import CHECKED, TRACE, flag
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.task_flags import TaskFlags
from ds_toolkit.data.examples import IGNORED, Example, Prompted, RowSchema
from ds_toolkit.data.fields import Fields
from ds_toolkit.data.records import Source
from ds_toolkit.data.rollouts import completed
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.schemas.prompts import is_tokenised, prompt_shape
from ds_toolkit.errors import UserError
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.loss.head_loss import Supervision
from ds_toolkit.ops.loss.log_probabilities import log_probabilities
from ds_toolkit.ops.sampler import Completion, Group, Sampler
from ds_toolkit.tasks.base import NO_LIMIT, USUAL_LENGTH, Loss
from ds_toolkit.tasks.built_in_rewards import require_number
from ds_toolkit.tasks.causal_lm import CausalLM, next_tokens
from ds_toolkit.tasks.language_model import end_tokens
from ds_toolkit.tasks.rewards import Rewards
from ds_toolkit.tasks.sampled import SampledTask

_USUAL_COMPLETION_LENGTH = 512
# The tokens of each completion that the check of the cache samples.
_PROBED_TOKENS = 3
# The longest prompts that are held against a reward model's positions before training.
_TRIED_PROMPTS = 32


class GrpoFlags(TaskFlags, task="grpo"):
    accepts = (
        *("chat_template", "apply_chat_template", "system_prompt", "chat_template_kwargs", "share_prefixes"),
        *("sample_prompt", "sample_every"),
    )

    reward_funcs: list[str] | None = flag(
        None, "each is FILE.py:FUNCTION, a reward model, exact_match, final_number or regex:PATTERN", CHECKED
    )
    reward_weights: list[float] | None = flag(None, "a weight for each reward function (default: 1)", CHECKED)
    reward_timeout: float = flag(300.0, "seconds that a reward function may take for one group", at_least=0.001)
    num_generations: int = flag(8, "completions to sample for each prompt", CHECKED, at_least=2)
    num_generations_eval: int | None = flag(None, "the same in evaluation (default: --num_generations)", at_least=1)
    max_completion_length: int | None = flag(
        None, "the most tokens in a completion (default: 512)", CHECKED, at_least=1
    )
    temperature: float = flag(1.0, "the sampling temperature", CHECKED | TRACE, at_least=0)
    top_p: float = flag(1.0, "sample from the likeliest tokens whose probabilities add up to this", CHECKED)
    # The default is None, and not 0, because checkpoints record it.
    beta: float | None = flag(
        None, "the weight of the KL to the starting model (default: 0)", CHECKED | TRACE, at_least=0
    )
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = flag("dapo", "how token losses are averaged, as in TRL", CHECKED)
    num_iterations: int = flag(1, "optimizer steps on each set of completions", CHECKED, at_least=1)
    epsilon: float = flag(0.2, "clip a token's probability ratio below at 1 - epsilon", CHECKED, at_least=0)
    epsilon_high: float | None = flag(
        None, "clip that ratio above at 1 + this (default: --epsilon)", CHECKED, at_least=0
    )
    scale_rewards: Literal["group", "batch", "none"] = flag(
        "group", "divide advantages by the standard deviation of the group's or the batch's rewards", CHECKED
    )
    mask_truncated_completions: bool = flag(False, "leave completions that were cut off out of the loss", CHECKED)
    ds3_gather_for_generation: bool | None = flag(
        None, "ZeRO-3: gather the whole model once for a step's sampling (default: on if memory allows)"
    )
    num_completions_to_print: int = flag(2, "completions to show with each logged step", at_least=0)


@dataclass(frozen=True, kw_only=True)
class _Tempered(Supervision):
    """Targets under logits that are divided by a temperature."""

    temperature: float

    def losses(self, logits: Tensor, part: slice) -> Tensor:
        return super().losses(logits.float() / self.temperature, part)

    def losses_and_gradient(self, logits: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        losses, gradient = super().losses_and_gradient(logits.float() / self.temperature, part)
        return losses, gradient.div_(self.temperature).to(logits.dtype)


class Grpo(CausalLM, SampledTask):
    """Samples a group of completions for each prompt, and makes those with the higher rewards likelier."""

    name = "grpo"
    is_deterministic = True
    has_loss_pass = splits_rows = teaches_turns = False
    usual_learning_rate = 1e-6
    loss_metrics = ()
    flags_class = GrpoFlags

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        super().__init__(source, _completed_settings(settings, source.position_limit))
        self.completion_length = self.max_new_tokens = self.length_of("max_completion_length", 0)
        self.max_length = self.length_of("max_length", NO_LIMIT)
        self.max_prompt_length = self.max_length - self.completion_length
        if self.max_prompt_length < 1:
            raise UserError(
                f"--max_completion_length takes all {self.max_length} tokens of a row, and leaves no prompt. Lower it, "
                "or raise --max_length."
            )
        self.rewards = Rewards(self.settings)
        self.extra_passes = int(bool(GrpoFlags.of(settings).beta))

    @property
    def score_names(self) -> tuple[str, ...]:
        return ("reward", *(f"rewards/{name}/mean" for name in self.rewards.names))

    @property
    def usual_length(self) -> int:
        return self.settings.max_length or min(self.max_length, USUAL_LENGTH + self.completion_length)

    def identity(self) -> object:
        return super().identity(), self.max_prompt_length, self.rewards.need_numbers

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        return self.adopt(prompt_shape(fields, self.naming_prompt(fields), source))

    def encode(self, example: Example) -> Row:
        prompt, record = (example.prompt, example.record) if isinstance(example, Prompted) else (example, None)
        sequence = self.sequences.of(prompt)[-1]
        size = len(sequence.encoded.tokens)
        row = self.sequences.cut(sequence, size) | {"labels": [IGNORED] * size, "record": record}
        return row | {"items": 1, "learnt": 0, "tokens_cut": max(0, size - self.max_prompt_length)}

    def encode_all(self, example: Example) -> list[Row]:
        if self.rewards.need_numbers and isinstance(example, Prompted):
            require_number(json.loads(example.record)["answer"])
        return [self.encode(example)]

    def review(self, rows: Rows, split: str) -> None:
        super().review(rows, split)
        parts = rows.each_source if split != "test" else ()
        if (names := self.rewards.needing_answers) and parts and not any(map(_has_answers, parts)):
            raise UserError(
                f"{names[0]} compares completions with answers, and {rows.source.name} has none. Name their column "
                "with --target_column."
            )
        if (models := self.rewards.models) and any(is_tokenised(part.schema) for part in parts):
            raise UserError(
                f"The reward model {models[0].name} reads prompts as text, and {rows.source.name} has them as "
                "input_ids. Give them as text or as turns."
            )
        if models and parts:
            self._require_room_in_reward_models(rows)

    def _require_room_in_reward_models(self, rows: Rows) -> None:
        """Try the longest prompts that will be sampled from. In other tokens, their order may differ a little."""
        sampled = np.flatnonzero(rows.column("tokens_cut") == 0)
        longest = sampled[np.argsort(-rows.column("source_size")[sampled], kind="stable")[:_TRIED_PROMPTS]].tolist()
        for index in longest:
            record = json.loads(rows.take([index])[0]["record"])
            for model in self.rewards.models:
                if not model.has_room_after(record):
                    limit = model.source.position_limit
                    raise UserError(
                        f"The reward model {model.name} has {limit} positions, too few for the prompt of "
                        f"{rows.place_of(index)}. To leave such prompts out, set --max_length to {limit} or less."
                    )

    def fullest_rows(self, rows: Rows, count: int) -> Rows:
        """The longest prompts, each as one row with a group of completions that differ from their first token."""
        longest = np.resize(np.argsort(-rows.column("source_size"), kind="stable")[:count], count).tolist()
        has_tokens, size = rows.sequences.has_tokens, GrpoFlags.of(self.settings).num_generations
        prompts = [
            row["input_ids"] if has_tokens else self.probe_tokens(self.usual_length - self.completion_length, seed)
            for seed, row in enumerate(rows.take(longest))
        ]
        completions = [np.full(self.completion_length, member % self.vocabulary) for member in range(size)]
        return completed(rows, [each for each in prompts for _ in range(size)], completions * count, together=size)

    def sampler(self) -> Sampler:
        ends, settings = frozenset(end_tokens(self.model.generation_config)), self.settings
        return Sampler(
            self.model,
            self.device,
            ends,
            self.completion_length,
            GrpoFlags.of(settings).temperature,
            GrpoFlags.of(settings).top_p,
        )

    def verify(self, model: Any, device: torch.device) -> None:
        super().verify(model, device)
        for each in self.rewards.models:
            each.load(device)
        if not self._cache_is_exact():
            raise UserError(
                "With its cache this model gives other probabilities than without, so it would not learn from its own "
                "samples. Use another model, or try --attn_implementation eager."
            )

    def _cache_is_exact(self) -> bool:
        """Sample a few tokens, and compare that with a plain pass over them."""
        prompts = [self.probe_tokens(length, seed=length) for length in (6, 3)]
        sampler = replace(self.sampler(), ends=(), max_length=_PROBED_TOKENS)
        sample = partial(sampler.sample, [Group(prompt, [0, 1]) for prompt in prompts])
        drawn = sample()
        batch = self.collate([self.probe_completion(prompts[at // 2], each.tokens) for at, each in enumerate(drawn)])

        def sums_of(completions: list[Completion]) -> Tensor:
            return torch.tensor([completion.log_probability for completion in completions])

        def plain_sums() -> Tensor:
            return self.token_log_probabilities(self.model, batch).view(len(drawn), -1).sum(dim=1).cpu()

        def cached_states() -> Tensor:
            head, seen = self.model.get_output_embeddings(), list[Tensor]()
            with head.register_forward_pre_hook(lambda _head, arguments: seen.append(arguments[0][:, -1])):
                sample()
            # The first pass reads the prompts, and has no cache yet.
            return torch.stack(seen[1:_PROBED_TOKENS], dim=1)

        def plain_states() -> Tensor:
            states = self.supervision(batch).pick(self.head_states(batch))
            return states[batch["picks"].tolist()].view(len(drawn), _PROBED_TOKENS, -1)[:, 1:]

        if not self.comparison.agree(Probe(lambda: sums_of(sample()), sums_of(drawn)), Probe(plain_sums)):
            return False
        # A fault stands out from the noise of half precision more in the states than in a few sums.
        return not self.settings.is_rounded_coarsely or self.comparison.agree(Probe(cached_states), Probe(plain_states))

    def verify_lengths(self, longest: int, tokens: int) -> None:
        super().verify_lengths(longest, tokens)
        if self.isolation_length:
            raise UserError(
                f"A prompt and completion of more than {self.isolation_length:,} tokens change what this model samples "
                f"beside them. Set --max_length to {self.isolation_length} or less."
            )

    def probe_completion(self, prompt: list[int], completion: list[int]) -> Row:
        tokens = prompt + completion
        labels = [IGNORED] * len(prompt) + completion
        return self.idle_row() | {"input_ids": tokens, "labels": labels, "source_size": len(tokens)}

    def collate(self, rows: list[Row]) -> Batch:
        """A batch of completed rows. `members` has their numbers, and `owners` each learnt token's place among them."""
        sequences = rows or [self.idle_row()]
        batch, places = self.laid_out(sequences)
        wanted = np.concatenate([*map(next_tokens, sequences)])
        distinct, picks, _ = self.distinct_targets(places, wanted)
        owners = np.repeat(np.arange(len(sequences)), [each["source_size"] for each in sequences])[wanted != IGNORED]
        members = [row.get("number") for row in rows]
        return batch | distinct | {"picks": torch.tensor(picks), "owners": torch.tensor(owners), "members": members}

    def probe_batch(self, rows: int, source: int, target: int) -> Batch:
        batch = self.collate([self.probe_row(source)] * rows)
        # One token stands for all, since a trace keeps only the first targets.
        terms = dict.fromkeys(("advantages", "weights", "reference"), torch.ones(1)) | {"per_token": 1.0}
        return batch | terms | dict.fromkeys(("picks", "owners"), torch.zeros(1, dtype=torch.long))

    def token_log_probabilities(self, caller: nn.Module, batch: Batch) -> Tensor:
        wanted = self.supervision(batch)
        if GrpoFlags.of(self.settings).temperature != 1:
            wanted = _Tempered(**vars(wanted), temperature=GrpoFlags.of(self.settings).temperature)
        with self.attending(batch):
            found = log_probabilities(caller, self.model, self.model_inputs(batch), wanted, self.tail)
        return found.to(self.device).index_select(0, batch["picks"].to(self.device))

    def token_weights(self, lengths: NDArray[np.int64]) -> NDArray[np.float64]:
        counts = {
            "dapo": np.full(len(lengths), lengths.sum()),
            "grpo": lengths * len(lengths),
            "dr_grpo": np.full(len(lengths), len(lengths) * self.completion_length),
        }
        return np.asarray((lengths > 0) / counts[str(GrpoFlags.of(self.settings).loss_type)].clip(min=1))

    def compute_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Loss:
        """The clipped objective. Without `old` log-probabilities the model is still the one that sampled."""
        flags, logs = GrpoFlags.of(self.settings), self.token_log_probabilities(caller, batch)
        advantages, weights = (batch[name].index_select(0, batch["owners"]) for name in ("advantages", "weights"))
        if "keep" in batch:
            batch["keep"](logs.detach())
        ratios = (logs - batch.get("old", logs.detach())).exp()
        low, high = (
            1 - flags.epsilon,
            1 + (flags.epsilon if flags.epsilon_high is None else flags.epsilon_high),
        )
        losses = -torch.minimum(ratios * advantages, ratios.clamp(low, high) * advantages)
        is_low, is_high = (ratios < low) & (advantages < 0), (ratios > high) & (advantages > 0)
        metrics = {
            "clip_ratio/low_mean": is_low,
            "clip_ratio/high_mean": is_high,
            "clip_ratio/region_mean": is_low | is_high,
        }
        if flags.beta:
            gaps = batch["reference"] - logs
            # The ratio makes the estimate's gradient that of the divergence itself.
            metrics["kl"] = (gaps.expm1() - gaps) * ratios
            losses = losses + flags.beta * metrics["kl"]
        means = {name: (values * (weights > 0)).sum() * batch["per_token"] for name, values in metrics.items()}
        return Loss((losses * weights).sum(), means)

    def facts(self) -> dict[str, str]:
        flags, rewards = GrpoFlags.of(self.settings), self.rewards
        objective = f"{flags.loss_type} loss, without dropout"
        objective += f", with a KL to the starting model at beta {flags.beta:g}" if flags.beta else ""
        sampling = f"{flags.num_generations} completions of at most {self.completion_length} tokens for each prompt"
        sampling += f", at temperature {flags.temperature:g}" + f" and top_p {flags.top_p:g}" * (flags.top_p < 1)
        sampling += f", for {flags.num_iterations} steps each" * (flags.num_iterations > 1)
        terms = (
            f"{weight:g} x " * (weight != 1) + name for name, weight in zip(rewards.names, rewards.weights, strict=True)
        )
        return {"objective": objective, "sampling": sampling, "reward": " + ".join(terms)}


def _has_answers(rows: Rows) -> bool:
    return any(json.loads(row["record"])["answer"] is not None for row in rows.table.select_columns("record"))


def _completed_settings(settings: Settings, position_limit: int | None) -> Settings:
    if not GrpoFlags.of(settings).reward_funcs:
        raise UserError("grpo needs something to judge its completions. Name it with --reward_funcs.")
    if not (GrpoFlags.of(settings).temperature and 0 < GrpoFlags.of(settings).top_p <= 1):
        raise UserError("grpo samples, at a --temperature above 0 and a --top_p above 0 and at most 1. Correct that.")
    if settings.long_rows == "cut" and "long_rows" in settings.given:
        raise UserError("A prompt that is cut asks something else, so grpo leaves long ones out. Drop --long_rows.")
    flags = settings.forwarded
    if flags.get("metric_for_best_model") in ("loss", "eval_loss") and "metric_for_best_model" in settings.given:
        raise UserError("grpo's evaluation measures rewards, and no loss. Use --metric_for_best_model reward.")
    if flags.get("metric_for_best_model") or flags.get("load_best_model_at_end"):
        settings = settings.with_defaults({"metric_for_best_model": "reward"})
    room = (settings.max_length or position_limit or 2 * _USUAL_COMPLETION_LENGTH) // 2
    length = GrpoFlags.of(settings).max_completion_length or min(_USUAL_COMPLETION_LENGTH, room)
    if settings.long_rows == "cut" or settings.max_length:
        settings = replace(settings, long_rows="drop")
    return settings.updated({"max_completion_length": length})
