"""Estimate the memory that sampling needs for its cache, the reward models and the reference model."""

import transformers
from torch import nn
from transformers.cache_utils import DynamicLayer

from ds_toolkit.batching.padded_batches import JOINED_BATCHES
from ds_toolkit.models.census import census
from ds_toolkit.models.inspect.recurrent_state import state_size
from ds_toolkit.models.load.build import build_meta_model
from ds_toolkit.ops.attention.packing import has_cap_or_sinks
from ds_toolkit.ops.decoding.padded import SPARE_POSITIONS
from ds_toolkit.ops.decoding.sampler import prompts_held
from ds_toolkit.ops.decoding.slots import PREFILL_TOKENS, aligned, common_prefix
from ds_toolkit.planner.memory_models.base import Sampling
from ds_toolkit.train.job import Job

# How many fp32 tensors of shape (sequences, vocabulary) are alive at once while one token is sampled. `generate` makes
# further copies.
_SCORE_COPIES, _COPIES_FOR_TOP_P, _COPIES_OF_GENERATE = 4, 6, 3


def sampling_of(job: Job, outline: nn.Module, packs: bool) -> Sampling | None:
    """Return the worst-case sizes for one rank's sampling of completions, such as the key-value cache's bytes.

    Return None if the job's task samples no completions. The job must come from `Job.with_training_rows`, so that its
    rows include completions of the maximum length. That length also bounds all turns and tool results of an episode.
    `outline` is the model on the meta device, and `packs` says whether it takes packed rows.
    """
    task, settings = job.task, job.settings
    if not task.sampling:
        return None
    assert settings.global_batch_size
    # The completions that this rank samples, and the number of prompts that they belong to.
    size = task.sampling.group_size
    own = -(-settings.global_batch_size * size // job.world.size)
    groups = -(-own // size)
    new = task.sampling.completion_length
    length, batch_size = job.rows.longest()[0] - new, settings.per_device_eval_batch_size
    if job.prompt_budget:
        batch_size = min(batch_size, max(1, job.prompt_budget // max(1, length)))
    batches = -(-groups // batch_size)
    prompts = -(-groups // batches)
    sequences, width = min(own, prompts * size), 4 if settings.precision == "fp32" else 2
    copies = _SCORE_COPIES + (_COPIES_FOR_TOP_P if settings.value("top_p") < 1 else 0)
    state_bytes = state_size(outline).nbytes(width)
    if packs and settings.share_prefixes is not False and not (state_bytes or has_cap_or_sinks(outline)):
        common = len(common_prefix([row["input_ids"][:length] for row in job.rows.take(range(groups))]))
        held = prompts_held(sequences, [size] * min(groups, JOINED_BATCHES * prompts)) or sequences
        # The shared cache keeps all positions, even for a layer with a sliding window.
        per_token = width * key_value_elements(job, 1)
        prompt_bytes = per_token * (common + held * aligned(length - 1 - common))
        cache_bytes = prompt_bytes + per_token * sequences * aligned(new)
        if batches > 1:
            # Later prompts are read while the slots hold their own tokens.
            prompt_bytes = cache_bytes
        read = common + prompts * (length - common)
        at_once = min(PREFILL_TOKENS, max(common, read - common))
    else:
        # The last sampled token never enters the cache, and the cache grows by several positions at a time.
        held = length + max(1, -(-(new - 1) // (SPARE_POSITIONS + 1))) * (SPARE_POSITIONS + 1)
        prompt_bytes = prompts * (width * key_value_elements(job, length) + state_bytes)
        cache_bytes = sequences * (width * key_value_elements(job, held, grows=new > SPARE_POSITIONS + 1) + state_bytes)
        read, at_once, copies = prompts * length, prompts * length, copies + _COPIES_OF_GENERATE
    judges = task.rewarded.rewards.models if task.rewarded else []
    return Sampling(
        read,
        at_once,
        length,
        sequences,
        new,
        batches,
        prompt_bytes,
        cache_bytes,
        score_bytes=sequences * 4 * copies * job.source.vocabulary,
        reward_model_bytes=width
        * sum(census(build_meta_model(judge.source, judge.settings)).total for judge in judges),
        gathers=settings.value("ds3_gather_for_generation"),
        keeps_start=bool(task.rewarded and settings.value("beta")),
        steps=settings.value("num_iterations"),
    )


def key_value_elements(job: Job, length: int, grows: bool = False) -> int:
    """Return the number of elements in the key-value cache of one sequence of `length` tokens.

    Set `grows` if the cache is enlarged during sampling. Enlarging copies one layer's cache at a time, so the result
    then includes a second copy of the largest layer's cache.
    """
    config = job.source.config.get_text_config()
    layers = [layer for layer in transformers.DynamicCache(config=config).layers if isinstance(layer, DynamicLayer)]
    if not layers:
        return 0
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    positions = [min(length, getattr(layer, "sliding_window", length)) for layer in layers]
    return int(2 * heads * width * (sum(positions) + (max(positions) if grows else 0)))
