"""Load one model, and score it on the rows and on their resamples."""

import json
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ds_toolkit.comparison import bootstrap
from ds_toolkit.comparison.bootstrap import Replicates
from ds_toolkit.data.rollouts import Floats
from ds_toolkit.data.rows import Rows
from ds_toolkit.metrics.scorer import Scorer, mean_scorer
from ds_toolkit.setup.rank import RunContext
from ds_toolkit.setup.startup import open_for_inference
from ds_toolkit.tasks.parts.generated import Generated, note_unfinished
from ds_toolkit.train.evaluation.metric_sums import means_of
from ds_toolkit.train.job import Job
from ds_toolkit.train.step.grpo import RolloutSource, answers_of
from ds_toolkit.train.trainer import StepTrainer
from ds_toolkit.train.verification import verify_lengths

# A pass gives the loss of a whole batch. So the loss is resampled by random groups of rows, of which there are this
# many at most. Groups of independent rows are independent too, so the interval is as valid as one from single rows.
_LOSS_GROUPS = 100


@dataclass(frozen=True)
class Scored:
    """One model's results."""

    scores: dict[str, float]
    replicates: Replicates
    # The names of the scores that come from the loss pass. They are means over tokens, for a language model.
    loss_names: tuple[str, ...]
    # Each row's prediction, as users see it.
    answers: list[Any]
    confusions: list[tuple[str, str, int]]


def score_model(context: RunContext, job: Job) -> Scored:
    """Score the job's model on its validation rows. All ranks call this together."""
    rows, task = job.validation, job.task
    assert rows is not None
    predicts = bool(task.score_names)
    if task.generates and not task.sampling:
        # A document has no prompt to answer.
        has_prompts = task.source.config.is_encoder_decoder or rows.column("prompt_size").max() > 1
        predicts = predicts and has_prompts
    with ExitStack() as cleanup:
        trainer = open_for_inference(context, job, cleanup)
        cleanup.enter_context(context.screen.showing_bars())
        trainer.reference.complete(trainer.job, [rows])
        with trainer.inferring():
            verify_lengths(trainer.job, [rows])
            scores, replicates = _losses(trainer, rows) if task.has_loss_pass and not task.sampling else ({}, {})
            if job.settings.has_tools:
                predictions, values = _played(trainer, rows)
            else:
                predictions, values = trainer.evaluator.predictions(rows) if predicts else [], None
    loss_names = tuple(scores)

    scorer: Scorer | None = None

    def make_scorer() -> None:
        # This runs on the main thread, which a user's function may need for signals.
        nonlocal scorer
        scorer = (
            _reward_scorer(trainer, predictions, rows, values)
            if task.rewarded
            else task.predictor.scorer(predictions, rows)
        )

    def score_predictions() -> Scored:
        note_unfinished(predictions)
        found = scorer(np.arange(len(rows))) if scorer else task.score(predictions, rows)
        numbers = context.screen.track(range(bootstrap.RESAMPLES if scorer else 0), "resampling")
        with context.screen.showing_bars():
            resampled = bootstrap.replicates(scorer, len(rows), numbers) if scorer else {}
        answers = [task.predictor.present(prediction)["prediction"] for prediction in predictions] if scorer else []
        confusions = task.predictor.confusions(predictions, rows)
        return Scored(scores | found, replicates | resampled, loss_names, answers, confusions)

    if not predictions:
        return Scored(scores, replicates, loss_names, [], [])
    job.world.on_main(make_scorer)
    return job.world.on_main_without_timeout(score_predictions)


def _played(trainer: StepTrainer, rows: Rows) -> tuple[list[Any], Floats | None]:
    """Play one greedy episode with tools for each row. Return the last turns, and each function's rewards."""
    source = trainer.source
    assert isinstance(source, RolloutSource)
    groups = source.sample_all(trainer.evaluator, rows, 1, is_greedy=True)
    scored = source.score_all(trainer.evaluator, groups, trainer.state)
    return answers_of(groups), np.array([group.verdict.rewards[0] for group in scored])


def _reward_scorer(trainer: StepTrainer, predictions: list[Generated], rows: Rows, values: Floats | None) -> Scorer:
    """Return a scorer of the rewards that GRPO's functions give to the greedy answers, or of their known `values`."""
    task = trainer.job.task
    assert task.rewarded
    rewards, records = task.rewarded.rewards, map(json.loads, rows.values("record"))
    if values is None:
        judged = zip(map(rows.place_of, range(len(rows))), records, (text for text, _ in predictions), strict=True)
        values = rewards.of_answers(judged, task.encoder.tokenizer, trainer.state)
    total = np.where(np.isnan(values).all(axis=1), np.nan, np.nansum(values * rewards.weights, axis=1))
    by_function = {f"rewards/{name}": column for name, column in zip(rewards.names, values.T, strict=True)}
    return mean_scorer({"reward": total} | by_function)


def _losses(trainer: StepTrainer, rows: Rows) -> tuple[dict[str, float], Replicates]:
    """Return the loss and its metrics, on all rows and on each resample."""
    if not rows.column("items").any():
        return {}, {}
    evaluator = replace(trainer.evaluator, track=lambda positions, _: positions)
    groups = np.array_split(np.random.default_rng(0).permutation(len(rows)), min(len(rows), _LOSS_GROUPS))
    terms = trainer.evaluator.loss_terms(rows, np.arange(len(rows)))
    totals = [
        evaluator.loss_sums(trainer.network, rows, np.sort(groups[number]), terms)
        for number in trainer.track(range(len(groups)), "computing the loss")
    ]

    def means(chosen: Any) -> dict[str, float]:
        return means_of([totals[number] for number in chosen], trainer.job.task)

    return means(range(len(totals))), bootstrap.replicates(means, len(totals))
