"""The start-up checks of sampling: whether a model gives the same logits with a key-value cache as without one."""

from typing import Any

import torch
from torch import Tensor

from ds_toolkit.checks.comparison import Probe
from ds_toolkit.checks.runner import ProbeRunner
from ds_toolkit.compat.transformers.mixers import mixers_of
from ds_toolkit.errors import UserError
from ds_toolkit.ops.attention.packing import packing_failure_reason
from ds_toolkit.ops.decoding.padded import PaddedSampler
from ds_toolkit.ops.decoding.requests import Group, Rules
from ds_toolkit.ops.decoding.sampler import SharedCacheSampler

# How many tokens of each completion are decoded.
_TOKENS = 3


def check_shared_cache(runner: ProbeRunner) -> ProbeRunner:
    """Turn on the sampler's shared cache if the model gives the same logits through it."""
    try:
        reason = _known_disabled_reason(runner)
        if not reason and not _is_exact(runner, SharedCacheSampler):
            reason = "a token would not get its own result from the cache"
    except Exception as error:
        if not (reason := packing_failure_reason(error)):
            raise
    return runner.with_reason("shared_cache", reason)


def _known_disabled_reason(runner: ProbeRunner) -> str | None:
    """Return what rules out the shared cache without a test. Short rows would not show the last two causes."""
    if not runner.model.paths.is_on("shared_prefixes"):
        return "no prefixes are shared"
    if mixers_of(runner.model.module):
        return "the cache has no place for the state of a recurrent or convolutional layer"
    if runner.task.encoder.images:
        return "prompts may have images"
    rope_types = {str(getattr(module, "rope_type", "")) for module in runner.model.module.modules()}
    if any("dynamic" in kind or "longrope" in kind for kind in rope_types):
        return "the rotary frequencies depend on the longest text in a batch"
    if getattr(runner.task.source.config.get_text_config(), "attn_temperature_tuning", False):
        return "the model scales each query by its index in the input"
    return None


def require_exact_cache(runner: ProbeRunner) -> None:
    """Refuse a model that gives other logits with transformers' own cache than without it."""
    if not _is_exact(runner, PaddedSampler):
        raise UserError(
            "With its cache this model gives other probabilities than without, so it would not learn from its own "
            "samples. Use another model, or try --attn_implementation eager."
        )


def _is_exact(runner: ProbeRunner, kind: type[SharedCacheSampler | PaddedSampler]) -> bool:
    """Decode fixed tokens in two groups of two, and compare a row of each group with an ordinary forward pass."""
    model, tokens = runner.model, runner.task.encoder.probe_tokens
    prompts = [tokens(length, seed=length) for length in (6, 3)]
    forced = [tokens(_TOKENS, seed=10 + row) for row in range(4)]

    def decoded() -> Tensor:
        seen = list[Tensor]()

        def force(_texts: Any, logits: Tensor) -> Tensor:
            wanted = torch.tensor([[row[len(seen)]] for row in forced], device=logits.device)
            seen.append(logits)
            return torch.zeros_like(logits).scatter_(1, wanted, 1.0)

        sampler = kind(model.module, model.device, Rules((), processors=[force], is_greedy=True), len(forced))
        sampler.sample([Group(prompt, [0, 1], _TOKENS) for prompt in prompts])
        return torch.stack(seen, dim=1)[1:3].to(model.device)

    def plain() -> Tensor:
        rows = [torch.tensor([prompt + row[:-1]]) for prompt, row in zip(prompts, forced[1:3], strict=True)]
        return torch.stack([runner.token_outputs({"input_ids": row})[-_TOKENS:] for row in rows]).to(model.device)

    return runner.comparison.agree(Probe(decoded), Probe(plain))
