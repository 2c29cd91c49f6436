"""The part of the Python class `Model` that runs on each rank.

Each rank has a `Session`, which keeps one trainer alive between the calls of `fit`, `evaluate` and `predict`.
"""

import copy
import inspect
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from ds_toolkit.api.bundle import Data, ModelBundle
from ds_toolkit.api.callbacks import attributes_of, calling_back
from ds_toolkit.batching.batches import BatchFormat
from ds_toolkit.checkpoints import folders, resume
from ds_toolkit.checks.module import checked_loss, require_no_batch_norm, require_trainable
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Rows
from ds_toolkit.data.tensors import ExampleRows, Examples
from ds_toolkit.distributed import signals
from ds_toolkit.errors import StoppedError, UserError
from ds_toolkit.models.heads import Head, head_of
from ds_toolkit.models.load.build import base_model, is_adapter, turn_off_layerdrop
from ds_toolkit.models.source import ModelSource
from ds_toolkit.models.stored.sentence import SentenceHead, attach
from ds_toolkit.models.stored.speech import SpeechRecipe
from ds_toolkit.report.model_card import unnamed_card
from ds_toolkit.setup.job import build_job, resumed_job
from ds_toolkit.setup.rank import RunContext
from ds_toolkit.setup.resolve_settings import with_precision
from ds_toolkit.setup.rows import load_splits
from ds_toolkit.setup.startup import add_reports, open_trainer
from ds_toolkit.tasks.choose import USUAL_TASKS, implied_task
from ds_toolkit.tasks.module import ModuleTask, stacked
from ds_toolkit.tasks.parts.answer_scores import LABELS_KEY
from ds_toolkit.tasks.parts.generated import note_unfinished
from ds_toolkit.tasks.registry import task_class
from ds_toolkit.tokenize.prompt_format import KEY
from ds_toolkit.train.job import Beginning, Job
from ds_toolkit.train.saving.clock import SaveClock, minutes_between_saves
from ds_toolkit.train.saving.disk import require_disk_space

# The keys of a model's config that a task may set.
_TASK_CONFIG_KEYS = ("id2label", "label2id", "problem_type", "pad_token_id", "negative_label", "sentence_transformers")


class Session:
    """Keeps one rank's trainer alive between the calls of `Model.fit`, `Model.evaluate` and `Model.predict`."""

    def __init__(self, context: RunContext, bundle: ModelBundle, data: Mapping[str, Data]) -> None:
        """Build this rank's trainer for the model in `bundle`.

        `data` has the rows of the first `fit`, `evaluate` or `predict` call, from which the task is inferred. The
        trainer shards, casts and wraps `bundle.network` in place.
        """
        self.context, self.world, self.screen, self.held = context, context.world, context.screen, ExitStack()
        self._failure: Exception | None = None
        settings = context.settings
        with ExitStack() as cleanup:
            self.writes_files = bool(settings.output_dir and settings.do_train)
            if not self.writes_files:
                scratch = self.world.on_main(lambda: cleanup.enter_context(tempfile.TemporaryDirectory()))
                settings = replace(settings, output_dir=scratch)
            storage, self.checkpoint = resume.prepare_output_dir(settings, self.world, cleanup)
            folder = storage.local
            build = self._module_job if bundle.loss else self._text_job
            job = build(replace(settings, output_dir=str(folder)), context.strategy, bundle, data)
            job = replace(job, is_model_given=True)
            # The call that opened this session runs next, and reuses these rows.
            self._first_rows: Mapping[str, Rows] = job.splits
            # If the starting weights are the reference model, record their checksum. A checkpoint must not resume
            # against another reference, such as the weights that its own run trained.
            scores_with_start = job.task.objective.references is not None and not job.second_model
            keeps_start_for_kl = job.task.rewarded and job.train is not None and settings.value("beta")
            self._start_digest = bundle.digest() if scores_with_start or keeps_start_for_kl else None
            self.trainer = open_trainer(context, job, cleanup, model=bundle.network)[0]
            if scores_with_start:
                # Keep the starting weights, because later calls may bring rows that need reference scores.
                start_folder = self.world.on_main(
                    lambda: cleanup.enter_context(tempfile.TemporaryDirectory(".start", ".", folder))
                )
                self.trainer.checkpointer.start_path = Path(start_folder) / "weights"
            add_reports(self.trainer, self.screen, folder if self.writes_files else None)
            self.cleanup = cleanup.pop_all()

    def _module_job(self, settings: Settings, strategy: Strategy, bundle: ModelBundle, data: Mapping[str, Any]) -> Job:
        assert bundle.loss
        settings = with_precision(settings, self.world)
        require_trainable(network := bundle.network)
        parameters = inspect.signature(network.forward).parameters.values()
        self._input_count = sum(parameter.default is parameter.empty for parameter in parameters)
        rows = {split: _example_rows(content, split, self._input_count) for split, content in data.items()}
        first = next(iter(rows.values()))
        loss = checked_loss(network, bundle.loss, first, self.world.device)
        task = ModuleTask.of(network, loss, first.take([0])[0], bundle.metrics or {}, settings)
        if (batch := task.collator([], BatchFormat()))["targets"] is not None:
            self._input_count = len(batch["inputs"]) if isinstance(batch["inputs"], tuple | list) else 1
        return Job(settings, strategy, self.world, task, rows.get("train"), rows.get("validation"), rows.get("test"))

    def _text_job(self, settings: Settings, strategy: Strategy, bundle: ModelBundle, data: Mapping[str, Any]) -> Job:
        base = base_model(bundle.network)
        turn_off_layerdrop(base.config)
        head = head_of(base)
        if head is None or (settings.task and task_class(settings.task).head is not head):
            raise UserError(
                f"A {type(base).__name__} does not do {settings.task or 'any task that is known here'}. Load it with "
                "another auto class, or give a `loss` and `targets`."
            )
        revision = bundle.network.active_peft_config.revision if is_adapter(bundle.network) else None
        source = ModelSource(
            base.name_or_path, None, base.config, bundle.tokenizer, head, bundle.recipe, revision=revision
        )
        if bundle.source:
            source = replace(bundle.source, config=base.config, tokenizer=bundle.tokenizer)
        if head is Head.SPEECH:
            speech = source.speech or SpeechRecipe.stored_in(
                [(name, None) for name in [base.name_or_path] if name], base.config
            )
            source = replace(source, speech=replace(speech, generation=base.generation_config))
        if source.vocabulary > source.model_vocabulary:
            raise UserError("The tokenizer has more tokens than the model. Call `resize_token_embeddings` first.")
        rows = {split: Source.joined(content) for split, content in data.items()}
        resumed = self.checkpoint.state["run"].get("task") if self.checkpoint and not settings.allow_changes else None
        flags = {
            "task": settings.task or resumed or implied_task(source, settings, rows) or USUAL_TASKS[head],
            "do_eval": "validation" in data or bool(settings.do_train and settings.validation_split),
            "do_predict": "test" in data,
        }
        job = build_job(settings.updated(flags), strategy, self.world, data, source, bundle.metrics, self.checkpoint)
        if job.source.replaces_head:
            raise UserError(
                "The model's head does not match the labels in the data. Load the model with "
                f"num_labels={job.source.config.num_labels}."
            )
        vars(base.config).update(_task_config(job))
        if recipe := job.source.sentence:
            torch.manual_seed(settings.seed)
            given_head = SentenceHead(recipe, list(bundle.layers)) if bundle.layers else None
            attach(base, given_head or SentenceHead.load(recipe, base.config, None))
        return job

    def configs(self) -> dict[str, Any]:
        """Return the model config and tokenizer settings that this rank chose for the task, such as the class labels.

        `Model` copies these settings to the user's model, so that the saved model matches the trained one.
        """
        job = self.trainer.job
        if not job.task.has_tokens:
            return {}
        return {
            "config": _task_config(job) if job.source.head.has_labels else {},
            "tokenizer": job.task.encoder.tokenizer_settings,
            "recipe": job.source.sentence,
            "speech": job.source.speech,
            "is_own_reference": bool(self._start_digest),
            "saved_dtype": job.saved_dtype,
        }

    def _rows(self, data: Mapping[str, Any]) -> Mapping[str, Rows]:
        task = self.trainer.job.task
        first, self._first_rows = self._first_rows, {}
        if not task.has_tokens:
            return {split: _example_rows(content, split, self._input_count) for split, content in data.items()}
        rows = first or load_splits(data, task)
        if task.head.writes_text:
            # These may be the first chat rows, so add their end-of-turn tokens to the generation config.
            task.encoder.adapt_generation(self.trainer.network.generation_config)
        return rows

    def fit(
        self, data: Mapping[str, Data], values: dict[str, Any], callbacks: Sequence[TrainerCallback], is_verbose: bool
    ) -> dict[str, Any]:
        """Run this rank's part of one `Model.fit` call. `values` has the flags that the call sets.

        In the returned dict, "weights" is the path of a temporary checkpoint with the trained weights. That checkpoint
        exists until `release` is called.
        """
        trainer, job = self.trainer, self.trainer.job
        self.screen.console.quiet = not (is_verbose and self.world.is_main)
        rows = self._rows(data)
        settings = job.settings.updated(values)
        job = replace(job, settings=settings, train=rows["train"], validation=rows.get("validation"))
        is_split = job.dims.data > 1 or settings.per_device_train_batch_size < (settings.global_batch_size or 0)
        if is_split and not job.task.has_tokens:
            require_no_batch_norm(trainer.network)
        job = self._beginning(job)
        trainer.rank_model.job = job
        for name in settings.forwarded.keys() & values.keys():
            setattr(trainer.args, name, values[name])
        self.world.on_main(lambda: folders.set_aside_later_checkpoints(trainer.checkpointer.storage, job.steps_done))
        trainer.checkpointer.clock = SaveClock(minutes_between_saves(settings) if self.writes_files else 0)
        if self.writes_files:
            require_disk_space(trainer.checkpointer, trainer.args, saves_model=False)
        self._failure, is_main_thread = None, threading.current_thread() is threading.main_thread()
        deferring = signals.deferring_signals(keeps_running=True) if is_main_thread else nullcontext()
        with self.screen.showing_bars(), deferring, calling_back(trainer, callbacks):
            try:
                trainer.train()
            except Exception as error:
                if not (isinstance(error, StoppedError) or trainer.checkpointer.has_work_to_save(error)):
                    raise
                self._failure = error
                if self.writes_files and trainer.checkpointer.has_work_to_save(error):
                    trainer.checkpointer.save_after(error)
            weights = self.held.enter_context(trainer.checkpointer.weights())
        network, tokenizer = base_model(trainer.network), job.task.encoder.prompting and job.source.tokenizer
        return {
            "weights": weights.path,
            "log": trainer.state.log_history,
            "is_stopped": isinstance(self._failure, StoppedError),
            "has_failed": self._failure is not None,
            "generation_config": copy.deepcopy(network.generation_config) if job.task.head.writes_text else None,
            "prompting": tokenizer and (tokenizer.chat_template, _stored_prompting(tokenizer)),
            "card": unnamed_card(trainer) if job.task.has_tokens and job.source.weights else None,
            "callbacks": [attributes_of(callback, trainer) for callback in callbacks],
        }

    def _beginning(self, job: Job) -> Job:
        """Return a copy of `job` that starts at the right step and epoch for this call of `fit`.

        The step count continues from the previous `fit`, or from the checkpoint that is being resumed. Training
        normally starts a new epoch. But if it resumes a checkpoint that was trained on the same rows, it continues at
        the row where that checkpoint stopped.
        """
        checkpoint, self.checkpoint = self.checkpoint, None
        settings = job.settings
        if self._start_digest:
            name = f"{settings.model_name_or_path} from starting weights with checksum {self._start_digest}"
            job = replace(job, settings=replace(settings, model_name_or_path=name))
        job = replace(resumed_job(job, checkpoint, self.context.ds_template), settings=settings)
        step, position = self.trainer.state.global_step, self.trainer.source.position._asdict()
        if checkpoint:
            is_finished = checkpoint.step >= checkpoint.state["total_steps"]
            may_differ = isinstance(job.train, ExampleRows) and not job.train.is_digested and job.settings.allow_changes
            if checkpoint.state["run"]["rows"] == job.identity["rows"] and not (is_finished and may_differ):
                return job
            step, position = checkpoint.step, checkpoint.state["position"]
        is_inside_epoch = bool(position["row"] or position.get("repeat"))
        return replace(job, began=Beginning(step, position["epoch"] + int(is_inside_epoch)))

    def release(self) -> None:
        """Wait until every rank has finished reading the temporary checkpoint that `fit` returned, and delete it."""
        self.world.barrier()
        self.held.close()

    def raise_failure(self) -> None:
        """Raise the error that ended the last `fit`.

        `fit` stores the error instead of raising it, so that `Model` can first copy back the weights trained so far.
        """
        failure, self._failure = self._failure, None
        assert failure is not None
        raise failure

    def assign(self, weights: Mapping[str, Tensor]) -> None:
        self.trainer.checkpointer.assign(weights)

    def evaluate(self, content: Data) -> dict[str, float]:
        rows = self._rows({"validation": content})["validation"]
        with self.screen.showing_bars():
            return self.trainer.assess(rows, bool(self.trainer.job.settings.predict_with_generate))[0]

    def predict(self, content: Data) -> Any:
        rows, task = self._rows({"test": content})["test"], self.trainer.job.task
        with self.screen.showing_bars(), self.trainer.inferring():
            predictions = self.trainer.evaluator.predictions(rows)
        if not task.has_tokens:
            return stacked(predictions)
        note_unfinished(predictions)
        return [task.predictor.present(prediction)["prediction"] for prediction in predictions]

    def close(self) -> None:
        self.held.close()
        self.cleanup.close()


def _stored_prompting(tokenizer: Any) -> dict[str, Any]:
    return {key: tokenizer.init_kwargs[key] for key in (KEY, LABELS_KEY) if key in tokenizer.init_kwargs}


def _task_config(job: Job) -> dict[str, Any]:
    return {name: getattr(job.source.config, name) for name in _TASK_CONFIG_KEYS if hasattr(job.source.config, name)}


def _example_rows(content: Examples, split: str, input_count: int) -> ExampleRows:
    if split == "test" and isinstance(content.content, tuple) and len(content.content) == input_count:
        # The tuple has one item for each input of the module, so none of its items is a target.
        content = replace(content, content=(content.content,))
    rows = ExampleRows.of(content, f"The {split} data")
    if split != "test" and not rows.column("items").any():
        named = f"has no column {content.targets!r}" if content.targets else "has no targets"
        raise UserError(f"The {split} data {named}. Name their column with `targets`, or give (inputs, targets) pairs.")
    return rows
