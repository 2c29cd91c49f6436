"""Estimate the memory that GRPO's sampling needs for the key-value cache, the reward models and the reference model."""

import transformers
from transformers.cache_utils import DynamicLayer

from ds_toolkit.models.census import census
from ds_toolkit.models.load.build import build_meta_model
from ds_toolkit.ops.sampler import SPARE_POSITIONS
from ds_toolkit.planner.memory_models.base import Sampling
from ds_toolkit.train.job import Job

# How many fp32 tensors of shape (sequences, vocabulary) are alive at once while one token is sampled.
_SCORE_COPIES, _SCORE_COPIES_WITH_TOP_P = 7, 12


def sampling_of(job: Job) -> Sampling | None:
    """Return the worst-case sizes for one rank's sampling of GRPO completions, such as the key-value cache's bytes.

    Return None if the job's task samples no completions. The job must come from `Job.with_training_rows`, so that its
    rows include completions of the maximum length.
    """
    task, settings = job.task, job.settings
    if not task.sampling:
        return None
    assert settings.global_batch_size
    # The completions that this rank samples, and the number of prompts that they belong to.
    own = -(-settings.global_batch_size * settings.value("num_generations") // job.world.size)
    groups = -(-own // settings.value("num_generations"))
    longest, new = job.rows.longest()[0], task.sampling.completion_length
    batch_size = settings.per_device_eval_batch_size
    if job.prompt_budget:
        batch_size = min(batch_size, max(1, job.prompt_budget // max(1, longest - new)))
    batches = -(-groups // batch_size)
    prompts = -(-groups // batches)
    sequences, width = min(own, prompts * settings.value("num_generations")), 4 if settings.precision == "fp32" else 2
    # The last sampled token never enters the cache, and the cache grows by several positions at a time.
    held = longest - new + max(1, -(-(new - 1) // (SPARE_POSITIONS + 1))) * (SPARE_POSITIONS + 1)
    copies = _SCORE_COPIES if settings.value("top_p") == 1 else _SCORE_COPIES_WITH_TOP_P
    return Sampling(
        prompts,
        longest - new,
        sequences,
        new,
        batches,
        prompt_cache_bytes=prompts * width * key_value_elements(job, longest - new),
        cache_bytes=sequences * width * key_value_elements(job, held, grows=new > SPARE_POSITIONS + 1),
        score_bytes=sequences * 4 * copies * job.source.vocabulary,
        reward_model_bytes=width
        * sum(census(build_meta_model(judge.source, judge.settings)).total for judge in task.sampling.rewards.models),
        gathers=settings.value("ds3_gather_for_generation"),
        keeps_start=bool(settings.value("beta")),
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
