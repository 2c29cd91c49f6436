"""Run one rank's part of `ds-toolkit generate`."""

import json
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, count
from typing import Any

import numpy as np

from ds_toolkit.batching.padded_batches import JOINED_BATCHES, joined_batches
from ds_toolkit.checkpoints import resume
from ds_toolkit.compat.startup import group_store
from ds_toolkit.config.deepspeed.generate import generate
from ds_toolkit.config.strategy import PRESETS, Strategy
from ds_toolkit.data.records import Source
from ds_toolkit.errors import OutOfMemoryError, UserError
from ds_toolkit.generation import resuming, sampling
from ds_toolkit.generation.journal import Journal
from ds_toolkit.generation.prompts import prompt_job
from ds_toolkit.generation.request import Request
from ds_toolkit.generation.sampling import Sample
from ds_toolkit.models.census import weight_bytes
from ds_toolkit.models.inspect.fp16_overflow import known_overflow
from ds_toolkit.models.load.build import DTYPES, build_meta_model
from ds_toolkit.report import overview
from ds_toolkit.report.screen import Screen
from ds_toolkit.setup.rank import RunContext
from ds_toolkit.setup.startup import open_trainer
from ds_toolkit.train.job import Job
from ds_toolkit.train.trainer import StepTrainer
from ds_toolkit.utils import hardware, words
from ds_toolkit.utils.files import expanded
from ds_toolkit.utils.notices import notify

# The largest fraction of a device's memory for weights. The rest is for the KV cache and activations.
_WEIGHT_SHARE = 0.8
_GPU_BATCH_SIZE = 64
_LOG_SECONDS = 30
_LEAST_CALLS = 8


def run(
    context: RunContext, request: Request, prompts: Source | None = None, is_temporary: bool = False
) -> dict[str, Any]:
    """Generate every output that an interrupted run has not already stored, and write the output file.

    Return a dict of counts, such as "prompts" and "outputs". If the request names no output file, the dict also has the
    generated "texts".

    Set `is_temporary` for a job that will never be resumed. That skips the checksum of the model's weights, which is
    needed only to check a resumed job.
    """
    settings, strategy, world, screen = context.settings, context.strategy, context.world, context.screen
    has_prompts = bool(prompts or request.input_file) or request.prompt is not None
    advice = "Lower --batch_size, or spread the model with --strategy mp. Running the command again resumes the job."
    with context.explaining_out_of_memory(advice), ExitStack() as cleanup:
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory())
        journal = Journal(expanded(request.output_file or f"{world.gather(scratch)[0]}/outputs.jsonl"))
        settings = resuming.settings_for(journal, replace(settings, output_dir=scratch), world)
        job = prompt_job(request, prompts, settings, strategy, world)
        if len(set(world.gather(job.rows.fingerprint))) > 1:
            raise UserError("The ranks read different prompts or tokenizers from the same paths. Give all the same.")
        world.on_main(lambda: cleanup.enter_context(journal.held()))
        if request.output_file and not is_temporary:
            record = world.on_main_without_timeout(lambda: resuming.job_record(job, request, context.settings))
            world.on_main(lambda: resuming.start_or_resume(journal, record, job, request))
        resume.require_shared_folder(journal.folder, world, "--output_file")
        trainer = open_generator(context, job, cleanup)
        request = _with_batch_for_gpus(request, trainer)
        if request.output_file:
            screen.facts({"prompts" if key == "test" else key: text for key, text in overview.header(trainer).items()})
        result = _Generation(trainer, request, journal, screen, has_prompts).run()
        if not request.output_file:
            if result["cut_off"]:
                notify(f"{_cut_off(result)}.")
            lines = world.on_main(lambda: journal.output.read_bytes().splitlines())
            return result | {"texts": [json.loads(line)["output"] for line in lines]}
        world.barrier()
    screen.facts({"generated": _summary(result, request), "saved": str(journal.output)})
    return result


def _with_batch_for_gpus(request: Request, trainer: StepTrainer) -> Request:
    """Raise the default --batch_size on a GPU, where a decoding step takes hardly longer for more sequences.

    The default stays if a batch that runs out of memory cannot be split and tried again.
    """
    job = trainer.job
    if job.world.device.type != "cuda" or job.ranks_share_passes or "per_device_eval_batch_size" in job.settings.given:
        return request
    trainer.rank_model.job = replace(
        job, settings=job.settings.updated({"per_device_eval_batch_size": _GPU_BATCH_SIZE})
    )
    return replace(request, batch_size=_GPU_BATCH_SIZE)


def open_generator(context: RunContext, job: Job, cleanup: ExitStack) -> StepTrainer:
    """Load the model for generation, spread over as many devices as it needs."""
    if (spread := _spread_to_fit(job)) != job.strategy:
        job, context = replace(job, strategy=spread), replace(context, ds_template=generate(spread))
    return open_trainer(context, job, cleanup)[0]


def _spread_to_fit(job: Job) -> Strategy:
    """Return the strategy to generate with.

    If the user chose no strategy and the weights do not fit on one device, the result is model parallelism over the
    fewest devices that can hold them. Otherwise it is the job's current strategy.
    """
    settings, world = job.settings, job.world
    if settings.strategy or job.strategy.is_split:
        return job.strategy
    needed = weight_bytes(build_meta_model(job.source, settings), DTYPES[settings.precision].itemsize)
    room = _WEIGHT_SHARE * min(world.gather(job.capacity(world.device)))
    if needed <= room:
        return job.strategy
    is_alone = world.size == 1 and world.device.type == "cuda"
    devices = len(hardware.visible_gpus()) if is_alone else world.size
    size = next((n for n in range(2, devices + 1) if (is_alone or devices % n == 0) and needed <= n * room), None)
    if size is None:
        raise OutOfMemoryError(
            f"The weights take {words.size(needed)}, and {words.counted(devices, 'device')} can hold "
            f"{words.size(devices * room)} and still generate. Use more devices{_halving_advice(job)}."
        )
    notify(f"The weights take {words.size(needed)}, too much for one device, so they are spread over {size}.")
    spread = replace(PRESETS["mp"], group_size=size)
    return replace(spread, zero_stage=0, data_parallel=False) if is_alone else spread


def _halving_advice(job: Job) -> str:
    """Return the end of an out-of-memory message that suggests --bf16 or --fp16, whichever suits the device.

    Return "" if the model is in half precision already.
    """
    device = job.world.device
    if job.settings.precision != "fp32":
        return ""
    if device.type == "cpu" or hardware.has_fast_bf16(device):
        return ", or --bf16"
    overflow = known_overflow(job.source.config)
    return f", or --fp16, although {overflow}" if overflow else ", or --fp16"


class _Generation:
    """Generates the outputs that are not yet stored on disk, and then writes the output file."""

    def __init__(self, trainer: StepTrainer, request: Request, journal: Journal, screen: Screen, has_prompts: bool):
        self.trainer, self.job, self.request, self.journal, self.screen = trainer, trainer.job, request, journal, screen
        self.config = sampling.config_for(self.job, request, has_prompts)
        generator = self.job.task.generator
        sizes = self.job.rows.column("prompt_size")
        self.lengths = np.where(sizes > generator.longest_whole_prompt, generator.max_prompt_length, sizes).tolist()

    def run(self) -> dict[str, Any]:
        job, started, drawn = self.job, time.perf_counter(), 0
        with self.screen.showing_bars(), self.trainer.inferring():
            while missing := job.world.on_main(self._missing):
                if not drawn and self.journal.entries:
                    notify(f"Resuming after {words.counted(len(self.journal.entries), 'sample')}.")
                self._generate(
                    sampling.batches(missing, self.lengths, job.task, self.config, self.request, job.prompt_budget)
                )
                drawn += len(missing)
        return job.world.on_main(self._publish) | {"generated": drawn, "seconds": time.perf_counter() - started}

    def _choose(self, row: int) -> tuple[list[Sample], list[Sample], int]:
        """Decide which outputs of one prompt to keep, and which must still be generated.

        Return three values: the finished outputs to keep, the outputs to generate next, and the number of duplicate
        texts that --unique dropped.

        A prompt's outputs are numbered, and are considered in that order instead of the order in which they finished.
        The choice therefore does not depend on the devices or on interruptions.
        """
        num_samples, is_unique = self.request.num_samples, self.request.unique
        kept, missing, seen, repeats = list[Sample](), list[Sample](), set[int](), 0
        for draw in range(num_samples * (self.request.max_draws if is_unique and self.config.do_sample else 1)):
            entry = self.journal.entries.get(sample := Sample(row, draw))
            if len(kept) + len(missing) == num_samples:
                break
            if entry is None:
                missing.append(sample)
            elif is_unique and entry.digest in seen:
                repeats += 1
            else:
                kept.append(sample)
                seen.add(entry.digest)
        return kept, missing, repeats

    def _missing(self) -> list[Sample]:
        self.journal.catch_up()
        return [sample for row in range(len(self.lengths)) for sample in self._choose(row)[1]]

    def _calls(self, batches: list[list[Sample]]) -> list[list[list[Sample]]]:
        """Group the batches that are generated in one call. Each rank still gets enough calls to balance the work."""
        job, generator = self.job, self.job.task.generator
        most = min(JOINED_BATCHES, max(1, len(batches) // (_LEAST_CALLS * job.dims.data)))
        # A prompt near the position limit lowers the limit on new tokens of its whole call.
        has_room = max(self.lengths) <= generator.longest_independent_prompt(self.config.max_new_tokens)
        return joined_batches(batches, most if has_room and generator.uses_sampler(job.loaded, self.config) else 1)

    def _own_call_numbers(self, total: int) -> Iterator[int]:
        """Yield the numbers of the calls that this rank makes.

        Calls take different times, so a free rank normally takes the next one from a counter that all ranks share.
        If the model is sharded or split over ranks, the calls are assigned in a fixed order instead, because those
        ranks must run their collectives together.
        """
        job, name = self.job, self.job.world.on_main(lambda: uuid.uuid4().hex)
        if job.world.size == 1 or job.strategy.shards_parameters or job.strategy.ranks_per_replica > 1:
            # Round up, so that every replica gets the same number of calls.
            yield from range(job.dims.replica, total + -total % job.dims.data, job.dims.data)
        else:
            store = group_store()
            yield from iter(lambda: min(store.add(name, 1) - 1, total), total)

    def _generate(self, batches: list[list[Sample]]) -> None:
        job, screen, logged = self.job, self.screen, time.monotonic()
        bar = screen.bars.add_task("generating", total=len(batches), status="batches")
        synced_gpus = self.trainer.evaluator.synced_gpus
        draw = partial(sampling.draw, job, config=self.config, count=self.request.num_samples, synced_gpus=synced_gpus)
        calls = self._calls(batches)
        done = [*accumulate(map(len, calls))]
        for number in self._own_call_numbers(len(calls)):
            if number < len(calls) or synced_gpus:
                call = calls[number] if number < len(calls) else [batches[-1][:1]]
                samples = list(chain(*call))
                outputs = list(chain(*self.trainer.evaluator.splitter.run(partial(draw, slots=len(call[0])), samples)))
                if number < len(calls) and job.dims.stage == 0:
                    self.journal.append(samples, outputs)
            screen.bars.update(bar, completed=(completed := done[min(number, len(calls) - 1)]))
            if not screen.shows_bars and time.monotonic() - logged > _LOG_SECONDS:
                screen.say(f"batch {completed}/{len(batches)}")
                logged = time.monotonic()
        screen.bars.remove_task(bar)
        job.world.barrier()

    def _publish(self) -> dict[str, Any]:
        """Write the output file, and return the counts for the summary that the user sees.

        "prompts" and "outputs" count the prompts and the written texts. "duplicates" counts the texts that --unique
        dropped. "cut_off" counts the texts that reached the length limit. "missing" counts the outputs that were
        requested but not written, because the model gave too few distinct texts.

        In the file, an input column named `output` or `finish_reason` gets the prefix `original_`.
        """
        figures = {"prompts": len(self.lengths), "outputs": 0, "duplicates": 0, "cut_off": 0}

        def lines() -> Iterator[tuple[dict[str, Any], Sample]]:
            for row, record in enumerate(self.job.rows.records()):
                fields, (kept, _, repeats) = dict(record.fields), self._choose(row)
                for taken in [name for name in ("output", "finish_reason") if name in fields]:
                    free = next(name for n in count(1) if (name := "original_" * n + taken) not in fields)
                    fields[free] = fields.pop(taken)
                figures["cut_off"] += sum(self.journal.entries[sample].finish_reason == "length" for sample in kept)
                figures["outputs"] += len(kept)
                figures["duplicates"] += repeats
                yield from ((fields, sample) for sample in kept)

        self.journal.publish(lines())
        return figures | {"missing": len(self.lengths) * self.request.num_samples - figures["outputs"]}


def _summary(result: dict[str, Any], request: Request) -> str:
    outputs, prompts = words.counted(result["outputs"], "output"), words.counted(result["prompts"], "prompt")
    clauses = [
        f"{outputs} for {prompts} in {words.duration(result['seconds'])}",
        _cut_off(result) if result["cut_off"] else "",
        f"dropped {words.counted(result['duplicates'], 'duplicate')}" if request.unique else "",
        f"{result['missing']:,} short, as too few were distinct. Raise --max_draws or --temperature"
        if result["missing"]
        else "",
    ]
    return "; ".join(filter(None, clauses))


def _cut_off(result: dict[str, Any]) -> str:
    return f"{words.counted(result['cut_off'], 'output')} cut off at --max_new_tokens"
