"""Define `Model`, the Python class that trains, evaluates, runs and saves a model that the user has in memory."""

import copy
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from ds_toolkit.api import refusals
from ds_toolkit.api.bundle import Data, ModelBundle
from ds_toolkit.api.keywords import keywords_of, refuse_arguments_of_fit, with_checked_keywords
from ds_toolkit.api.loading import bundle_of_object, load_named
from ds_toolkit.api.pool import WorkerPool
from ds_toolkit.api.saved_values import save_weights
from ds_toolkit.checkpoints import output_folder
from ds_toolkit.checkpoints.model import model_files
from ds_toolkit.checkpoints.store import Checkpoint, staging
from ds_toolkit.config.defaults import with_early_stopping
from ds_toolkit.config.facts import require_in_range
from ds_toolkit.config.parsing import known_settings, typed_values
from ds_toolkit.config.settings import ALL_FLAGS, Settings
from ds_toolkit.data.fields import plain_name
from ds_toolkit.data.records import Reading, Source
from ds_toolkit.distributed import launch
from ds_toolkit.errors import UserError, explaining_os_errors
from ds_toolkit.models.heads import Head, head_of
from ds_toolkit.models.load.build import base_model, is_adapter
from ds_toolkit.models.load.lora import add_lora, note_coverage
from ds_toolkit.models.source import ModelSource, adapt_tokenizer, open_model
from ds_toolkit.models.stored import cross_encoder
from ds_toolkit.models.stored.adapter_base import record_loaded_base
from ds_toolkit.models.stored.inputs import StoredInputs, configure_tokenizer
from ds_toolkit.models.stored.sentence import SentenceHead, SentenceRecipe
from ds_toolkit.models.stored.speech import SpeechRecipe
from ds_toolkit.report.model_card import named_card
from ds_toolkit.report.screen import Screen
from ds_toolkit.setup.rows import reading_for
from ds_toolkit.tasks.parts.answer_scores import LABELS_KEY
from ds_toolkit.tokenize.prompt_format import save_as_served
from ds_toolkit.utils import notices
from ds_toolkit.utils.files import expanded, write_atomically

_DEFAULT_BATCH_SIZE = 32
# When an argument of `fit` sets one of these flags, the value also applies to later calls.
_PERSISTENT_FLAGS = ("learning_rate", "global_batch_size")
_TRAINING_FLAGS = {
    "resume_from_checkpoint",
    "load_best_model_at_end",
    "early_stopping_patience",
    "metric_for_best_model",
}


class History(dict[str, list[float]]):
    """The result of `Model.fit`: a dict from each metric, such as `loss` or `val_loss`, to its value in each epoch."""

    @property
    def history(self) -> Self:
        """Return this object, so that `fit(...).history` works as in Keras."""
        return self


class Model:
    """Trains a Hugging Face model, a SentenceTransformer or any `torch.nn.Module`, on any number of devices.

    `model` may also be a hub name or a folder. It is then loaded as `ds-toolkit train` loads it, at the first call of
    `fit`, `evaluate` or `predict`, because the rows decide the task.

    A plain `torch.nn.Module` needs a function `loss(outputs, targets)`, and the name of the data's target column as
    `targets`. `flags` are the flags of `ds-toolkit train`, such as `devices=2, strategy="zero2"`.

    The ranks start at the first call of `fit`, `evaluate` or `predict`, and run until `close`. With `lora_rank`, an
    adapter is added to the given model in place, and the attribute `model` is the resulting `PeftModel`.
    """

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str],
        *,
        loss: Callable[[Any, Any], Any] | None = None,
        targets: str | Sequence[str] | None = None,
        inputs: Sequence[str] | None = None,
        metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        tokenizer: Any = None,
        callbacks: Sequence[TrainerCallback] = (),
        verbose: bool = True,
        **flags: Any,
    ) -> None:
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        if name is None:
            refusals.require_model_object(model, flags)
        elif loss or tokenizer is not None:
            raise UserError("A model that is given by name takes no `loss`, and `tokenizer_name` for `tokenizer`.")
        refuse_arguments_of_fit(flags, keywords_of(Model.fit))
        show = Screen(verbose and launch.current_rank_info().rank == 0).notice
        with notices.shown(show):
            # This converts old flag names first, because the checks below know only the current names.
            given = typed_values(known_settings(flags, "Model"))
        refusals.refuse_idle_flags(given, is_named=name is not None, has_loss=loss is not None)
        if loss is None:
            if collate:
                raise UserError("`collate` is only used with a `loss`. Give a `loss` too, or drop `collate`.")
            implied = typed_values({"target_column": targets, "text_columns": inputs and list(inputs)})
            self._bundle = replace(ModelBundle(None) if name else bundle_of_object(model, tokenizer), metrics=metrics)
        else:
            self._bundle = ModelBundle(model, None, None, None, loss, metrics, targets, inputs, collate)
            # bf16 would round the user's features to eight significant bits, so it is off unless asked for.
            implied = {} if "bf16" in flags else {"bf16": False}
        self.model = cast(Any, None if name else model)
        self.verbose, self._flags = verbose, implied | given
        # The files of a model that was given by name, until the model is loaded.
        self._unloaded: ModelSource | None = None
        with notices.shown(show):
            settings = Settings.of(self._flags)
            if name is not None:
                self._flags |= typed_values({"model_name_or_path": name})
                self._unloaded = open_model(Settings.of(self._flags))
                self._reading = reading_for(settings, self._unloaded)
            brings_adapter = bool(self._unloaded.adapter) if self._unloaded else is_adapter(self.model)
            refusals.refuse_settings(settings, brings_adapter or bool(settings.lora_rank), has_loss=loss is not None)
            if name is None:
                self._adopt(settings)
        self._callbacks = [callback() if isinstance(callback, type) else callback for callback in callbacks]
        # The model card of the last `fit`. `save` puts the folder's name into it.
        self._card: str | None = None
        self._pool: WorkerPool | None = None
        # The result of `_model_state` when the ranks last got the model, or None if they do not have it.
        self._synced_state: tuple[Any, str] | None = None
        self._has_optimizer = False
        self._has_trained = self._has_only_predicted = self._classifies = self._is_own_reference = False
        self._recipe: SentenceRecipe | None = None
        self._speech: SpeechRecipe | None = None
        # The dtype in which a trained Hugging Face model is saved, and the fp32 master weights of an adapter whose
        # parameters are in half precision.
        self._saved_dtype: torch.dtype | None = None
        self._masters: dict[str, Tensor] = {}

    def _adopt(self, settings: Settings) -> None:
        """Apply the flags that change the tokenizer or add an adapter to the model object that the user gave."""
        bundle = self._bundle
        if bundle.tokenizer is not None:
            adapt_tokenizer(bundle.tokenizer, settings)
        if settings.lora_rank:
            self._add_adapter(settings)
        for adapter in getattr(self._bundle.network, "peft_config", {}).values():
            record_loaded_base(adapter, getattr(base_model(self._bundle.network), "name_or_path", ""))
        if settings.strategy == "auto":
            notices.notify("`Model` plans only for a model that is given by name, so auto is ddp on several devices.")
        self._flags = {name: value for name, value in self._flags.items() if name not in refusals.ADAPTER_FLAGS}
        self._reading = Reading.of(settings)
        if not bundle.loss and (head := head_of(base := base_model(self._bundle.network))):
            stored = StoredInputs.of(bundle.tokenizer, base.config, head).columns
            self._reading = replace(self._reading, columns=self._reading.columns | {*map(plain_name, stored)})

    def _load_if_named(self, splits: Mapping[str, Any]) -> None:
        if self._unloaded is not None:
            with notices.shown(Screen(self.verbose and launch.current_rank_info().rank == 0).notice):
                rows = {split: Source.joined(parts) for split, parts in splits.items()}
                self.model, bundle = load_named(self._unloaded, Settings.of(self._flags), rows)
            self._bundle, self._unloaded = replace(bundle, metrics=self._bundle.metrics), None

    def _add_adapter(self, settings: Settings) -> None:
        network = self._bundle.network
        if is_adapter(network) or self._bundle.layers is not None:
            remedy = "It has an adapter" if is_adapter(network) else "Call the SentenceTransformer's `add_adapter`"
            raise UserError(f"`lora_rank` adds an adapter to a plain transformers model. {remedy}, so drop the flag.")
        # Initialise the adapter as `ds-toolkit train` does, without changing the user's random state.
        with torch.random.fork_rng():
            torch.manual_seed(settings.seed)
            self.model = add_lora(network, settings, head_of(network) or Head.NONE, in_fp32=True)
        note_coverage(self.model, settings)
        self._bundle = replace(self._bundle, network=self.model)

    @with_checked_keywords
    def fit(
        self,
        data: Any,
        targets: Any = None,
        *,
        validation_data: Any = None,
        epochs: float = 1,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        max_steps: int | None = None,
        shuffle: bool = True,
    ) -> History:
        """Train the user's model in place. A later call continues with the same optimizer state.

        `batch_size` is the global batch size: the rows of one step, on all devices together. `batch_size` and
        `learning_rate` also apply to later calls, until a call gives another value. After Ctrl-C, the model keeps the
        updates of the finished steps.
        """
        if not epochs > 0 or (max_steps is not None and max_steps < 1):
            raise UserError("`fit` would have no steps. Give positive `epochs` or `max_steps`.")
        splits = {"train": self._bundle.data(data, targets, "train", self._reading)}
        is_held_out = bool(self._flags.get("validation_split"))
        if validation_data is not None and is_held_out:
            raise UserError("`validation_data` and `validation_split` exclude each other. Give one of them.")
        is_validated = is_held_out or validation_data is not None
        if "early_stopping_patience" in self._flags and not is_validated:
            raise UserError("Early stopping needs scores. Give `validation_data` or `validation_split`.")
        if validation_data is not None:
            splits["validation"] = self._bundle.data(validation_data, None, "validation", self._reading)
        persistent = {name: self._flags[name] for name in _PERSISTENT_FLAGS if name in self._flags}
        persistent |= typed_values({"learning_rate": learning_rate, "global_batch_size": batch_size})
        require_in_range(persistent, ALL_FLAGS)
        values = persistent | typed_values(
            {
                "num_train_epochs": epochs,
                "max_steps": max_steps or -1,
                "train_sampling_strategy": "random" if shuffle else "sequential",
                "eval_strategy": "no" if not is_validated else "steps" if "eval_steps" in self._flags else "epoch",
            }
        )
        if self._bundle.loss and "per_device_train_batch_size" not in self._flags:
            values["per_device_train_batch_size"] = persistent.get("global_batch_size", _DEFAULT_BATCH_SIZE)
        pool = self._synced_pool(splits, values)
        self._flags |= persistent
        result = pool.call("call_session", "fit", splits, values, self._callbacks, self.verbose)
        self._take_weights(Checkpoint(result["weights"]))
        pool.call("call_session", "release")
        if result["generation_config"] is not None:
            base_model(self._bundle.network).generation_config = result["generation_config"]
        if result["prompting"]:
            tokenizer = self._bundle.tokenizer
            tokenizer.init_kwargs.pop(LABELS_KEY, None)
            tokenizer.chat_template, stored = result["prompting"]
            tokenizer.init_kwargs.update(stored)
        self._card = result["card"]
        for callback, attributes in zip(self._callbacks, result["callbacks"], strict=True):
            vars(callback).update(attributes)
        if result["is_stopped"]:
            raise KeyboardInterrupt
        if result["has_failed"]:
            pool.call("call_session", "raise_failure")
        return _history(result["log"])

    @with_checked_keywords
    def evaluate(self, data: Any, targets: Any = None) -> dict[str, float]:
        """Evaluate the model on `data`, and return a dict with the loss, the scores and the number of rows.

        The scores are the task's built-in metrics, or the `metrics` functions that were given to `Model`.
        """
        rows = self._bundle.data(data, targets, "validation", self._reading)
        return dict(self._synced_pool({"validation": rows}).call("call_session", "evaluate", rows))

    @with_checked_keywords
    def predict(self, data: Any) -> Any:
        """Return the model's prediction for each row of `data`, in order.

        A plain `torch.nn.Module` gives tensors. Any other model gives texts, labels or numbers, depending on its task.
        """
        rows = self._bundle.data(data, None, "test", self._reading)
        return self._synced_pool({"test": rows}).call("call_session", "predict", rows)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Save the model to a folder that `from_pretrained` or `SentenceTransformer` can load.

        For a plain `torch.nn.Module`, only the weights are saved, as `model.safetensors`.
        """
        if self._unloaded is not None:
            raise UserError("The model is loaded by the first `fit`, `evaluate` or `predict`. Call one before `save`.")
        bundle, path = self._bundle, expanded(folder)
        if launch.current_rank_info().rank != 0:
            return
        output_folder.refuse_overwrite(path, output_folder.MODEL_FILES, "Choose another folder.")
        model: Any = self.model
        with explaining_os_errors(f"Cannot write {path}", "Make room."), staging(path / ".model.partial") as staged:
            save_weights(model, bundle, staged, self._saved_dtype, self._masters)
            if bundle.tokenizer is not None:
                save_as_served(bundle.tokenizer, staged)
            if self._recipe and bundle.layers is None:
                SentenceHead.load(self._recipe, model.config, None).describe(staged)
            if self._speech:
                self._speech.extractor.save_pretrained(staged)
            if self._classifies:
                cross_encoder.describe(staged, base_model(model).config, bundle.tokenizer)
            if is_adapter(model) and not bundle.loss:
                model_files.write_generation_config(staged, base_model(model))
            if is_adapter(model) and self._classifies:
                base_model(model).config.architectures = [type(base_model(model)).__name__]
                base_model(model).config.save_pretrained(staged)
            if bundle.source and bundle.source.quantisation and is_adapter(model):
                bundle.source.quantisation.record_in(staged)
            if self._card or (path / "README.md").exists():
                (staged / "README.md").unlink(missing_ok=True)
            output_folder.refuse_overwrite(
                path, tuple(file.name for file in staged.iterdir()), "Choose another folder."
            )
            model_files.move_staged_model(staged, path)
        if self._card:
            write_atomically(output_folder.card_path(path), output_folder.signed(named_card(self._card, path)))

    def close(self) -> None:
        """Stop the ranks, which discards the optimizer state. The model keeps its weights."""
        self._has_optimizer = False
        if self._pool:
            self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _synced_pool(self, splits: dict[str, Data], training: dict[str, Any] | None = None) -> WorkerPool:
        """Start the ranks if necessary, send them the model's weights if those have changed, and return their pool.

        When `fit` calls this method, `training` is a dict of the flags that `fit` sets, such as the number of epochs.
        When `evaluate` or `predict` calls it, `training` is None.
        """
        self._load_if_named(splits)
        if self._pool is None or not self._pool.is_alive:
            self._warn_if_optimizer_lost("The last call's error ended the ranks")
            self._pool, self._synced_state, self._has_optimizer = WorkerPool(self._flags.get("devices")), None, False
        pool, state = self._pool, self._model_state()
        if self._synced_state and self._has_optimizer and state[0] == self._synced_state[0]:
            if state != self._synced_state:
                pool.call(
                    "call_session", "assign", {name: tensor.detach() for name, tensor in self._bundle.tensors().items()}
                )
        elif state != self._synced_state or training or (self._has_only_predicted and "test" not in splits):
            self._warn_if_optimizer_lost("The model's parameters are not those of the last call")
            self._synced_state, self._has_optimizer = None, False
            bundle = self._bundle if pool.starts_ranks else _host_copy(self._bundle)
            if configs := pool.call("open", self._settings(training), bundle, splits, self.verbose):
                self._copy_config_from_ranks(configs)
                if training is not None:
                    self._saved_dtype = configs["saved_dtype"]
            self._has_optimizer, self._has_only_predicted = training is not None, "test" in splits
            self._has_trained |= self._has_optimizer
        self._synced_state = state
        return pool

    def _warn_if_optimizer_lost(self, cause: str) -> None:
        if self._has_optimizer:
            reference = ", and the weights as they are now become the reference" if self._is_own_reference else ""
            warnings.warn(f"{cause}, so the optimizer starts anew{reference}.", stacklevel=5)

    def _settings(self, training: dict[str, Any] | None) -> Settings:
        """Return the settings with which the ranks build their trainer."""
        save_strategy = "steps" if "save_steps" in self._flags else "epoch"
        defaults: dict[str, Any] = {
            "global_batch_size": _DEFAULT_BATCH_SIZE,
            "lr_scheduler_type": "constant_with_warmup",
            "model_name_or_path": type(self.model).__name__,
            "logging_strategy": "steps" if "logging_steps" in self._flags else "epoch",
            "save_strategy": save_strategy if "output_dir" in self._flags else "no",
        }
        if self._bundle.loss:
            defaults |= {"learning_rate": 1e-3, "max_grad_norm": 0.0, "per_device_eval_batch_size": 256}
        elif self._bundle.has_adapter:
            # The adapter is in the model already, so `use_peft` only chooses the default learning rate.
            defaults["use_peft"] = True
        flags = self._flags | (training or {}) | {"do_train": training is not None}
        implies_strategy = flags.keys() & {"deepspeed", "pipeline_stages", "device_map"}
        is_planned = self._bundle.source is not None and training is not None
        if flags.get("strategy", "auto") == "auto" and not (implies_strategy or is_planned):
            flags["strategy"] = "ddp" if self._pool and self._pool.size > 1 else "single"
        if training is None:
            flags = {name: flags[name] for name in flags.keys() - _TRAINING_FLAGS}
        elif self._has_trained:
            # The output folder holds the checkpoints of this model's earlier training. Start afresh, because a new
            # optimizer must not resume from them.
            flags |= {"resume_from_checkpoint": None, "allow_changes": False, "replace_run": True}
        settings = with_early_stopping(Settings.of(flags).with_defaults(defaults))
        if settings.strategy == "tp" or settings.tensor_parallel:
            raise UserError("Tensor parallelism loads its model itself. Use `ds-toolkit train`, or strategy='zero3'.")
        return settings

    def _copy_config_from_ranks(self, configs: dict[str, Any]) -> None:
        """Copy the settings that the ranks chose, such as the class labels, to the user's model config and tokenizer.

        `configs` is the result of `Session.configs`.
        """
        vars(base_model(self._bundle.network).config).update(configs["config"])
        self._classifies, self._is_own_reference = bool(configs["config"]), configs["is_own_reference"]
        tokenizer = self._bundle.tokenizer
        if tokenizer is not None and tokenizer.pad_token is None and (configs["config"] or configs["recipe"]):
            tokenizer.pad_token = tokenizer.eos_token
        self._recipe = configs["recipe"] and replace(configs["recipe"], classes=())
        self._speech = configs["speech"]
        configure_tokenizer(tokenizer, configs["tokenizer"])
        if configs["tokenizer"] and self._recipe and self._bundle.layers is not None:
            self._recipe.give_prompts_to(self.model)

    def _model_state(self) -> tuple[Any, str]:
        """Return a pair by which to detect changes to the user's model between calls.

        The first item lists each tensor's name, shape and `requires_grad`. The second is a checksum of all the values.
        """
        specs = [(name, tensor.shape, tensor.requires_grad) for name, tensor in self._bundle.tensors().items()]
        return specs, self._bundle.digest()

    @torch.no_grad()
    def _take_weights(self, checkpoint: Checkpoint) -> None:
        """Copy the trained parameters and the buffers from the ranks' checkpoint into the user's model."""
        for name, tensor in self._bundle.tensors().items():
            # Skip frozen parameters, because DeepSpeed may have rounded them to half precision.
            if name in checkpoint.tensor_specs and (tensor.requires_grad or not isinstance(tensor, nn.Parameter)):
                tensor.copy_(master := checkpoint.read(name))
                if self._bundle.has_adapter and tensor.requires_grad and tensor.dtype != master.dtype:
                    self._masters[name] = master
        self._synced_state = self._model_state()


def _host_copy(bundle: ModelBundle) -> ModelBundle:
    """Return a copy of the user's model on the CPU, for training in the user's own process.

    A copy is needed because the trainer shards, casts and wraps its model in place.
    """
    # Copy GPU parameters straight to the CPU, because their GPU may have no room for a second copy.
    on_gpus = (p for p in bundle.network.parameters() if p.is_cuda and type(p) is nn.Parameter)
    on_host = {id(p): nn.Parameter(p.detach().cpu(), p.requires_grad) for p in on_gpus}
    network, layers, loss = copy.deepcopy((bundle.network, bundle.layers, bundle.loss), on_host)
    return replace(bundle, network=network.cpu(), layers=layers, loss=loss, tokenizer=copy.deepcopy(bundle.tokenizer))


def _history(log: list[dict[str, Any]]) -> History:
    history = History()
    for entry in log:
        for name, value in entry.items():
            if name.startswith("eval_") and not name.endswith("_rows"):
                history.setdefault(name.replace("eval_", "val_", 1), []).append(value)
            elif "loss" in entry and name != "tokens":
                history.setdefault(name, []).append(value)
    return history
