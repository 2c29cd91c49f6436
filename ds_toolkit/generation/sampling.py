"""Group the outputs to generate into batches, and generate each batch.

An output's text depends only on its prompt, the seed, and its index among that prompt's outputs. It does not depend on
the other prompts in its batch.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ds_toolkit.batching.padded_batches import has_room
from ds_toolkit.compat.transformers.generation import fill_generation_defaults
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.generation.request import SAMPLING, Request
from ds_toolkit.ops.decoding.draws import stream_seed
from ds_toolkit.tasks.parts.decoding_rules import warpers_of
from ds_toolkit.tasks.parts.generated import Generated
from ds_toolkit.tasks.task import Task
from ds_toolkit.train.job import Job


class Sample(NamedTuple):
    """One output to generate: the prompt's row number, and the output's index among that prompt's outputs."""

    row: int
    draw: int


def config_for(job: Job, request: Request, has_prompts: bool) -> Any:
    """Return the model's generation config, overridden by the flags and with transformers' defaults filled in."""
    generator = job.task.generator
    stored = generator.generation_config or job.loaded.module.generation_config
    length = request.search.get("max_new_tokens") or min(stored.max_new_tokens or 2**31, generator.max_new_tokens)
    config, given = copy.deepcopy(stored), request.search
    fill_generation_defaults(config)
    vars(config).update(given, max_new_tokens=length, num_return_sequences=1)
    wants_variety = (request.num_samples > 1 or not has_prompts) and "num_beams" not in given
    if "do_sample" not in given and (given.keys() & SAMPLING.keys() or wants_variety):
        config.do_sample = True
    if config.do_sample and "num_beams" not in given:
        config.num_beams = 1
    if not config.do_sample and request.num_samples > config.num_beams:
        raise UserError(
            f"Without sampling a prompt has only {config.num_beams} best outputs, and --num_samples is "
            f"{request.num_samples}. Add --do_sample, or raise --num_beams."
        )
    try:
        warpers_of(config, torch.device("cpu"))
    except ValueError as error:
        raise UserError(f"transformers refuses these flags: {first_line(error)}. Correct that.") from None
    return config


def batches(
    samples: Sequence[Sample],
    lengths: Any,
    task: Task,
    config: Any,
    request: Request,
    token_budget: int | None,
) -> list[list[Sample]]:
    """Group the outputs to generate (`samples`) into batches, with the longest prompts first.

    Sorting keeps the padding small, and makes any out-of-memory error come early.
    """
    size = request.batch_size
    if config.num_beams > 1:
        # Beam sampling uses torch's global random state, so each sample runs alone. Without sampling, a prompt's
        # outputs are the best beams of one search, so they stay in one batch.
        size = 1 if config.do_sample else max(1, size // request.num_samples) * request.num_samples
    # These options would count padding tokens, so with them a batch holds only prompts of equal length.
    takes_padding = not (config.no_repeat_ngram_size or config.encoder_no_repeat_ngram_size or config.min_length)
    padded_up_to = task.generator.longest_independent_prompt(config.max_new_tokens) if takes_padding else 0

    def can_join(batch: list[Sample], sample: Sample) -> bool:
        longest, length = lengths[batch[0].row], lengths[sample.row]
        if len(batch) == size or longest > max(padded_up_to, length):
            return False
        is_same_search = not config.do_sample and sample.row == batch[-1].row
        return is_same_search or has_room(len(batch), longest, length, token_budget)

    grouped: list[list[Sample]] = []
    for sample in sorted(samples, key=lambda sample: (-lengths[sample.row], sample)):
        if not (grouped and can_join(grouped[-1], sample)):
            grouped.append([])
        grouped[-1].append(sample)
    return grouped


def draw(
    job: Job, batch: Sequence[Sample], config: Any, count: int, synced_gpus: bool, slots: int | None = None
) -> list[Generated]:
    """Generate one text for each item of `batch`. `count` is the total number of outputs wanted for each prompt."""
    config, rows = copy.deepcopy(config), [sample.row for sample in batch]
    generate = partial(job.task.generator.generate, job.loaded, config=config, synced_gpus=synced_gpus, slots=slots)
    if not config.do_sample:
        prompts, config.num_return_sequences = list(dict.fromkeys(rows)), count
        outputs = generate(job.rows.take(prompts))
        return [outputs[prompts.index(sample.row) * count + sample.draw] for sample in batch]
    seeds = [stream_seed(job.task.settings.seed, *sample) for sample in batch]
    if config.num_beams > 1:
        torch.manual_seed(seeds[0])
    return generate(job.rows.take(rows), seeds=seeds)
