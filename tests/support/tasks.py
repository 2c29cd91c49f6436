"""Tasks around a model in this process."""

from functools import cache, partial

import numpy as np
import pytest
import torch

from ds_toolkit.batching.schedule import Layout
from ds_toolkit.batching.steps import StepBuilder
from ds_toolkit.checks.comparison import Comparison
from ds_toolkit.checks.runner import ProbeRunner
from ds_toolkit.checks.startup import check_lengths, check_model, describe_fast_paths
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.records import Reading
from ds_toolkit.data.sources.readers import file_source, listed_source
from ds_toolkit.models.heads import language_head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.setup.rows import load_splits
from ds_toolkit.tasks.choose import choose_task
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.utils import notices
from tests.support import reference, tiny


def task_for(model, tokenizer=None, **values):
    tokenizer = tokenizer or tiny.tokenizer(appends_end=model.config.is_encoder_decoder)
    source = ModelSource("tiny", None, model.config, tokenizer, language_head(model.config))
    return choose_task(source, Settings.of(values))


def splits_of(task, **sources):
    """Each split's rows and the notices, from files or from lists of records."""

    def source(content, split):
        if isinstance(content, list):
            return listed_source("rows", content)
        return file_source(str(content), "--train_file", Reading.of(task.settings), split)

    with notices.held() as found:
        given = {split: each if isinstance(each, tuple) else (each,) for split, each in sources.items()}
        rows = load_splits({split: [source(one, split) for one in each] for split, each in given.items()}, task)
    return rows, "\n".join(found)


def shown(task, rows):
    """The rows as text, with what is learnt in square brackets."""
    texts = map(task.encoder.show, rows.take(range(len(rows))))
    return [text.replace("\u27e6", "[").replace("\u27e7", "]") for text in texts]


def run_checks(task, model):
    """Run the start-up checks on the CPU. The result has the `task`, and the loaded `model` with its fast paths."""
    passes = ProbeRunner(task, LoadedModel(model.eval()), Comparison(task.settings))
    if task.generates:
        task.encoder.adapt_generation(model.generation_config)
    with torch.no_grad():
        passes.model.paths = check_model(passes)
    return passes


def verified(model, **values):
    """Return the result of `run_checks` for the task that these settings choose, and the checks' notices."""
    task = task_for(model, **values)
    with notices.held() as found:
        passes = run_checks(task, model)
    return passes, found


def fast_paths(passes):
    """For each fast path: why it is off, or None."""
    return describe_fast_paths(passes.task, passes.model)


def collated(passes, rows):
    """The task's own micro-batch of these rows."""
    return passes.task.collator(rows, passes.model.batch_format)


def loss_of(passes, batch, training=True):
    """The task's own loss on a micro-batch."""
    return passes.task.objective.loss(passes.model, passes.model.module, batch, training=training)


def step_of(passes, records, budget=10**6):
    """The records as one rank's step, checked and scheduled as a run would. The checks update the model's paths."""
    rows = splits_of(passes.task, train=records)[0]["train"]
    with torch.no_grad():
        paths = passes.model.paths = check_lengths(passes, max(rows.longest()), min(budget, int(rows.sizes().sum())))
    limits = {"isolation_length": paths.isolation_length, "sequences_per_row": passes.task.sequences_per_row}
    layout = Layout(1, budget, paths.packs, shares=paths.shares(training=True), **limits)
    return StepBuilder(rows, partial(collated, passes), lambda: layout, 0)[np.arange(len(rows))]


@cache
def model_of(kind, **changes):
    return tiny.model(kind, **changes)


def task_with(tokenizer, kind="llama", positions=4096, **values):
    changes = {} if kind == "t5" else {"max_position_embeddings": positions}
    return task_for(model_of(kind, **changes), tokenizer, **{"do_train": True} | values)


def rows_of(task, records, split="train"):
    splits, said = splits_of(task, **{split: records})
    return splits[split].take(range(len(splits[split]))), said


def gradients(model, loss):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, trained)])


def assert_exact(passes, model, rows, smoothing=0.0, **options):
    """Hold the rows' step against each row alone, and return it."""
    step = step_of(passes, rows, **options)
    # Scaled, as every step's loss is: the head's gradient must follow.
    expected = 0.37 * sum(reference.row_loss(model, row, smoothing)[0] for row in rows)
    found = 0.37 * sum(loss_of(passes, batch).total for batch in step["micro_batches"])
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    assert reference.distance(gradients(model, found), gradients(model, expected)) < 1e-5
    return step
