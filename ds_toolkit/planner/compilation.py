"""Decide whether a run compiles its blocks, if the user has not set --torch_compile."""

from contextlib import suppress
from dataclasses import replace

from ds_toolkit.config.deepspeed.generate import Config
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.errors import UserError
from ds_toolkit.planner.budget import tuned_budget
from ds_toolkit.planner.predict import Planner

# Compiling takes well under a minute, and saved 20 to 26% of a step on an H200: see docs/results.md.
WORTHWHILE_MINUTES = 5


def with_compilation(planner: Planner, strategy: Strategy, settings: Settings, template: Config | None) -> Settings:
    """Return the settings with --torch_compile on, if the job allows that and is long enough to gain from it."""
    compiled = settings.updated({"torch_compile": True})
    if "torch_compile" in settings.given or not _compiles_to_one_graph(planner, strategy, compiled):
        return settings
    _, tokens_per_second = tuned_budget(planner, strategy, settings, template)
    return compiled if planner.run_tokens / tokens_per_second >= 60 * WORTHWHILE_MINUTES else settings


def _compiles_to_one_graph(planner: Planner, strategy: Strategy, compiled: Settings) -> bool:
    """Return whether the job is of the kind for which compiled blocks are tested, and were measured to be faster."""
    job, cluster = planner.job, planner.cluster
    has_attention_kernel = (
        cluster.has_fast_bf16
        and compiled.precision != "fp32"
        and (compiled.attn_implementation or "sdpa") == "sdpa"
        and not getattr(job.source.config, "attention_dropout", 0)
    )
    if not (has_attention_kernel and cluster.can_compile and job.has_plain_decoder and job.task.is_causal):
        return False
    # The compiler picks some kernels by timing them, so two runs may round differently.
    if compiled.value("full_determinism") or compiled.use_liger_kernel or compiled.use_dora or strategy.splits_tokens:
        return False
    # `require_same_pass` cannot check a compiled block that has dropout.
    if compiled.lora_dropout:
        return False
    # A job refuses settings that do not go together, such as compiled blocks and pipeline stages.
    with suppress(UserError):
        replace(job, strategy=strategy, settings=compiled)
        return True
    return False
