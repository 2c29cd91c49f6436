"""Group relative policy optimisation (Shao et al. 2024), with its losses as TRL defines them."""

import json
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from ds_toolkit.batching.batches import Batch, BatchFormat
from ds_toolkit.batching.collate import DecoderCollator, next_tokens
from ds_toolkit.config.facts import CHECKED, TRACE, flag
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import Chat, Example, Prompted, RowSchema
from ds_toolkit.data.fields import Fields
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.schemas.prompts import is_tokenised
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.loss.head_loss import Supervision
from ds_toolkit.rl.built_in_rewards import require_number
from ds_toolkit.rl.rewards import Rewards
from ds_toolkit.rl.sampling import RewardedSampling, RolloutBatch
from ds_toolkit.rl.tools.chat import ToolChat
from ds_toolkit.rl.tools.toolbox import Toolbox
from ds_toolkit.tasks.parts.balancing import with_balancing, with_config_coefficient, without_router_loss
from ds_toolkit.tasks.parts.generator import TextGenerator
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, Objective
from ds_toolkit.tasks.parts.prompts import PromptEncoder, SamplingFlags, with_sampling_defaults
from ds_toolkit.tasks.task import Task

# The number of prompts, longest first, that are checked against a reward model's position limit before training.
_TRIED_PROMPTS = 32


class GrpoFlags(SamplingFlags, task="grpo"):
    """The flags of --task grpo, which set the reward functions, the sampling of completions and the loss."""

    accepts = (
        *("chat_template", "apply_chat_template", "system_prompt", "chat_template_kwargs", "share_prefixes"),
        *("sample_prompt", "sample_every", "router_aux_loss_coef"),
    )

    reward_funcs: list[str] | None = flag(
        None, "each is FILE.py:FUNCTION, a reward model, exact_match, final_number or regex:PATTERN", CHECKED
    )
    reward_weights: list[float] | None = flag(None, "a weight for each reward function (default: 1)", CHECKED)
    reward_timeout: float = flag(300.0, "seconds that a reward function may take for one group", at_least=0.001)
    num_generations: int = flag(8, "completions to sample for each prompt", CHECKED, at_least=2)
    num_generations_eval: int | None = flag(None, "the same in evaluation (default: --num_generations)", at_least=1)
    temperature: float = flag(1.0, "the sampling temperature", CHECKED | TRACE, at_least=0)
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
    importance_sampling_level: Literal["token", "sequence"] = flag(
        "token", "clip each token's probability ratio, or their geometric mean over a completion (GSPO)", CHECKED
    )
    tools: list[str] | None = flag(None, "functions that the model may call, each as FILE.py:FUNCTION", CHECKED)
    environment_factory: str | None = flag(
        None, "FILE.py:CLASS of an environment, which is reset for each episode and whose methods are tools", CHECKED
    )
    max_tool_calling_iterations: int | None = flag(
        None, "the most turns of an episode whose calls are answered (default: no limit)", CHECKED, at_least=1
    )
    tool_timeout: float = flag(30.0, "seconds that one call of a tool may take", at_least=0.001)


@dataclass(frozen=True, kw_only=True)
class _Tempered(Supervision):
    """A cross-entropy on target tokens that first divides the logits by a temperature."""

    temperature: float

    def losses(self, logits: Tensor, chunk: slice) -> Tensor:
        return super().losses(logits.float() / self.temperature, chunk)

    def losses_and_gradient(self, logits: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
        losses, gradient = super().losses_and_gradient(logits.float() / self.temperature, chunk)
        return losses, gradient.div_(self.temperature).to(logits.dtype)


class GrpoEncoder(PromptEncoder):
    """Tokenises GRPO's prompts with the tools' descriptions, and checks that the rewards can judge their rows."""

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        super().__init__(source, settings)
        toolbox = Toolbox(self.settings) if self.settings.has_tools else None
        self.tools = (toolbox, ToolChat(self, toolbox.schemas)) if toolbox else None
        self.rewards = Rewards(
            self.settings, environment=toolbox.environment if toolbox and toolbox.has_reward else None
        )
        if not self.rewards.names:
            raise UserError(
                "grpo needs something to judge its completions. Name it with --reward_funcs, or give an environment "
                "that has a method get_reward."
            )

    def identity(self) -> object:
        return super().identity(), self.rewards.need_numbers, self.tools and self.tools[0].schemas

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        schema = super().recognise(fields, source, split)
        if self.tools and not schema.is_chat:
            raise UserError(
                f"Tools are described to the model by its chat template, and the prompts of {source} do not go through "
                "that. Give them as turns or as text with --apply_chat_template."
            )
        if self.tools:
            self.tools[1].choose_response_template()
        return schema

    def encode(self, example: Example) -> Row:
        prompt = example.prompt if isinstance(example, Prompted) else example
        if not (self.tools and isinstance(prompt, Chat)):
            return super().encode(example)
        prompt = replace(prompt, tools=self.tools[0].schemas, is_from_pair=False)
        return super().encode(replace(example, prompt=prompt) if isinstance(example, Prompted) else prompt)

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
        """Refuse the data if a prompt is too long for a reward model's context length.

        The prompts' lengths are known only for the tokenizer of the model being trained. A reward model's tokenizer may
        find a different prompt the longest, so several of the longest prompts are checked.
        """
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


@dataclass(frozen=True)
class RolloutCollator:
    """Builds a GRPO micro-batch from rows that each hold a prompt and one sampled completion."""

    decoder: DecoderCollator

    def __call__(self, rows: list[Row], form: BatchFormat) -> RolloutBatch:
        sequences = self.decoder.sequences_of(rows, form)
        labels = np.concatenate([*map(next_tokens, sequences)])
        owners = np.repeat(np.arange(len(sequences)), [row["source_size"] for row in sequences])
        return RolloutBatch(
            **self.decoder.answers(sequences, form, labels, owners), members=[row.get("number") for row in rows]
        )


class ClippedSurrogate(Objective[RolloutBatch]):
    """PPO's clipped loss on the completions' tokens, plus an optional KL penalty against the initial model."""

    allows_prefix_cache = True

    def __init__(self, flags: GrpoFlags) -> None:
        self.flags, self.extra_passes = flags, 1 if flags.beta else 0

    def outputs(self, model: LoadedModel, engine: nn.Module, batch: RolloutBatch) -> Tensor:
        """Return each completion token's log-probability at the sampling temperature, in one flat tensor."""
        targets = model.supervision(batch)
        if self.flags.temperature != 1:
            targets = _Tempered(**vars(targets), temperature=self.flags.temperature)
        return model.log_probabilities(engine, batch, targets).index_select(0, batch["picks"].to(model.device))

    def loss(self, model: LoadedModel, engine: nn.Module, batch: RolloutBatch, *, training: bool) -> Loss:
        flags, logs, owners = self.flags, self.outputs(model, engine, batch), batch["owners"]
        advantages, weights = batch["advantages"].index_select(0, owners), batch["weights"].index_select(0, owners)
        if "kept" in batch:
            batch["kept"].logs = logs.detach()
        log_ratios = logs - batch.get("old", logs.detach())
        ratios = token_ratios = log_ratios.exp()
        if flags.importance_sampling_level == "sequence" and "old" in batch:
            # Each token gets its episode's ratio as a value, and its own gradient. Their sum is the ratio's gradient.
            ratios = (_episode_means(log_ratios.detach(), batch).index_select(0, owners) + (logs - logs.detach())).exp()
        upwards = flags.epsilon if flags.epsilon_high is None else flags.epsilon_high
        low, high = 1 - flags.epsilon, 1 + upwards
        losses = -torch.minimum(ratios * advantages, ratios.clamp(low, high) * advantages)
        is_low, is_high = (ratios < low) & (advantages < 0), (ratios > high) & (advantages > 0)
        metrics = {
            "clip_ratio/low_mean": is_low,
            "clip_ratio/high_mean": is_high,
            "clip_ratio/region_mean": is_low | is_high,
        }
        if flags.beta:
            gaps = batch["reference"] - logs
            # Multiplying by the ratio gives the estimate the gradient of the true KL.
            metrics["kl"] = (gaps.expm1() - gaps) * token_ratios
            losses = losses + flags.beta * metrics["kl"]
        means = {name: (values * (weights > 0)).sum() * batch["per_token"] for name, values in metrics.items()}
        return Loss((losses * weights).sum(), means)

    def traced_terms(self, batch: RolloutBatch) -> Batch:
        # Values for a single token are enough, because the planner's trace keeps only a batch's first targets.
        terms = dict.fromkeys(("advantages", "weights", "reference"), torch.ones(1)) | {"per_token": 1.0}
        return terms | dict.fromkeys(("picks", "owners"), torch.zeros(1, dtype=torch.long))

    def facts(self) -> dict[str, str]:
        kl = f", with a KL to the starting model at beta {self.flags.beta:g}" if self.flags.beta else ""
        level = " on sequence-level ratios" if self.flags.importance_sampling_level == "sequence" else ""
        return {"objective": f"{self.flags.loss_type} loss{level}, without dropout{kl}"}


def _episode_means(log_ratios: Tensor, batch: RolloutBatch) -> Tensor:
    """Return the mean of the tokens' log-ratios over each row's episode."""
    if "episode_log_ratios" in batch:
        return batch["episode_log_ratios"]
    sums = torch.zeros_like(batch["advantages"])
    counts = sums.index_add(0, batch["owners"], torch.ones_like(log_ratios))
    return sums.index_add(0, batch["owners"], log_ratios) / counts.clamp(min=1)


class Grpo(Task[RolloutBatch]):
    """The GRPO task: samples several completions for each prompt, and makes high-reward completions likelier."""

    name = "grpo"
    flags_class = GrpoFlags
    head = Head.CAUSAL_LM
    is_causal = can_pack = is_deterministic = True
    has_loss_pass = False
    usual_learning_rate = 1e-6

    @classmethod
    def build(cls, source: ModelSource, settings: Settings, training: Source | None) -> Self:
        settings = _completed_settings(with_config_coefficient(settings, source), source.position_limit)
        encoder = GrpoEncoder(without_router_loss(source), settings)
        collator, length = RolloutCollator(DecoderCollator(encoder)), encoder.completion_length
        return cls(
            encoder,
            collator,
            with_balancing(ClippedSurrogate(GrpoFlags.of(settings)), encoder),
            TextGenerator(encoder, length),
            sampling=RewardedSampling(encoder, length, encoder.rewards, encoder.tools),
        )


def _has_answers(rows: Rows) -> bool:
    return any(json.loads(row["record"])["answer"] is not None for row in rows.table.select_columns("record"))


def _completed_settings(settings: Settings, position_limit: int | None) -> Settings:
    """Refuse flags that GRPO cannot honour, and fill in its defaults."""
    if not settings.has_tools and (idle := settings.given & {"max_tool_calling_iterations", "tool_timeout"}):
        raise UserError(f"--{min(idle)} does nothing without --tools or --environment_factory. Drop it.")
    best_by = settings.forwarded.get("metric_for_best_model")
    if best_by in ("loss", "eval_loss") and "metric_for_best_model" in settings.given:
        raise UserError("grpo's evaluation measures rewards, and no loss. Use --metric_for_best_model reward.")
    if best_by or settings.forwarded.get("load_best_model_at_end"):
        settings = settings.with_defaults({"metric_for_best_model": "reward"})
    return with_sampling_defaults(settings, "grpo", position_limit)
