"""Compute the reference model's log-probabilities once before training, and cache them on disk."""

import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets.fingerprint import Hasher
from numpy.typing import NDArray

from ds_toolkit.config.facts import Fact
from ds_toolkit.data.rows import Rows
from ds_toolkit.errors import UserError
from ds_toolkit.models.identity import model_identity
from ds_toolkit.tasks.parts.reference_scores import ReferenceScores
from ds_toolkit.train import verification
from ds_toolkit.train.evaluation.evaluator import ForwardBatches, Tracker
from ds_toolkit.train.job import Job
from ds_toolkit.utils import hardware
from ds_toolkit.utils.cache_folder import cache_folder
from ds_toolkit.utils.files import package_checksum, replacing
from ds_toolkit.utils.notices import notify

_BATCH_FLAGS = (
    *("global_batch_size", "per_device_train_batch_size", "per_device_eval_batch_size", "max_length"),
    *("micro_batch_tokens", "share_prefixes", "tiled_mlp"),
)


@dataclass
class ReferencePass:
    """Computes the reference model's log-probabilities of each row, for losses such as DPO's.

    A row is skipped if its log-probabilities are already known.
    """

    # Returns a context in which the reference model is loaded. The context yields that model's job.
    open_model: Callable[[], AbstractContextManager[Job]]
    track: Tracker
    # Whether the reference model's weights equal those in its files. Only then are its log-probabilities cached,
    # because the cache's key is derived from the files.
    is_stored: bool
    seconds: float = 0.0

    def complete(self, job: Job, splits: Sequence[Rows]) -> None:
        """Fill in the reference log-probabilities of the rows that lack them. All ranks call this together.

        The values come from the cache if possible, and otherwise from running the reference model.
        """
        scores, world = job.task.objective.references, job.world
        if scores is None or not any(_lacking(job, splits, scores)):
            return
        path = world.on_main_without_timeout(lambda: _cache_path(job)) if self.is_stored else None
        if path and (cached := world.on_main(lambda: _read(path))):
            scores.add(*cached)
        if not any(_lacking(job, splits, scores)):
            notify("The reference model's log-probabilities come from the cache.")
            return
        with self.open_model() as scorer:
            verification.verify_lengths(scorer, splits)
            started = time.perf_counter()
            for rows, indices, training in _lacking(job, splits, scores):
                batches = ForwardBatches(scorer, rows, training).through(indices, self.track, "reference")
                objective, model = scorer.task.objective, scorer.loaded
                outputs = [(batch["checksums"], objective.outputs(model, model.module, batch)) for batch in batches]
                checksums = [checksum for listed, _ in outputs for checksum in listed]
                is_real = np.array([checksum is not None for checksum in checksums])
                found = torch.cat([logs for _, logs in outputs]).cpu().numpy()[is_real]
                shares = world.gather((np.array(checksums)[is_real].astype(np.int64), found))
                scores.add(*map(np.concatenate, zip(*shares, strict=True)))
            self.seconds += time.perf_counter() - started
        if not np.isfinite(scores.scores).all():
            advice = "It overflows fp16; run without --fp16." if job.settings.fp16 else "Check its weights."
            raise UserError(f"The reference model's log-probabilities are not all finite. {advice}")
        if path:
            world.on_main(lambda: _write(path, scores))


def _lacking(
    job: Job, splits: Sequence[Rows], scores: ReferenceScores
) -> Iterator[tuple[Rows, NDArray[np.int64], bool]]:
    """Find the rows that have no reference log-probabilities yet.

    For each table with such rows, yield the table, the indices of those rows, and whether the table is training data.
    """
    for split in splits:
        training = split is job.train
        for part in [split] if training else [part for part in split.each_source if part.column("items").any()]:
            indices = job.rows_ahead() if training else np.arange(len(part))
            for rows in job.task.objective.scored_rows(part):
                checksums, firsts = np.unique(rows.column("checksum")[indices], return_index=True)
                if len(lacking := indices[np.sort(firsts[scores.lacks(checksums)])]):
                    yield rows, lacking, training


def _cache_path(job: Job) -> Path:
    """Return the path of the file that caches the job's reference log-probabilities.

    The file's name is a hash of the reference model, the rows, and the settings that affect rounding.
    """
    source, settings = (job.second_model or job).source, job.settings
    model = (
        model_identity(source),
        repr(source.quantisation),
        source.vocabulary,
        # The seed initialises any layers that the model's files lack.
        settings.seed,
        settings.attn_implementation,
    )
    key = Hasher.hash((model, _arithmetic(job), job.rows.fingerprint, package_checksum()))
    return cache_folder("references") / f"{key}.npz"


def _arithmetic(job: Job) -> dict[str, Any]:
    """Return the settings and hardware facts that affect the reference model's rounding, for the cache's key.

    In half precision or TF32, the result includes the strategy and the batch sizes. The reference model must round like
    the trained model, or else the two would disagree even before the first step.

    In fp32, the strategy and the batch sizes are left out, because they change the log-probabilities only by about
    1e-6.
    """
    settings, device = job.settings, job.world.device
    facts = {"precision": settings.precision, "device": device.type, "versions": hardware.versions()}
    if not settings.is_rounded_coarsely:
        return facts
    return facts | {
        "tf32": settings.forwarded.get("tf32"),
        "kernels": (hardware.device_name(device), hardware.describe(device)["device_model"]),
        # DeepSpeed casts all weights. Under autocast, trained weights stay in fp32, as do the states they produce.
        "strategy": repr(job.strategy),
        "trained": (bool(settings.do_train), settings.values_with(Fact.TRACE)),
        # A kernel's order of summing depends on the sizes of its batch.
        "batches": (job.dims.data, {name: getattr(settings, name) for name in _BATCH_FLAGS}),
    }


def _read(path: Path) -> tuple[Any, Any] | None:
    """Return the cached row checksums and scores, or None if the file is missing or damaged."""
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), path.open("rb") as file:
        stored = np.load(file)
        return stored["checksums"], stored["scores"]
    return None


def _write(path: Path, scores: ReferenceScores) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez(file, checksums=scores.checksums, scores=scores.scores)
    except OSError as error:
        notify(f"The reference cannot be cached in {path.parent} ({error.strerror}), so a resume computes it again.")
