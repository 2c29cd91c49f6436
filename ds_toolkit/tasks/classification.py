"""One text or a pair, to a class, a set of classes or a number."""

import copy
import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from ds_toolkit.batching.steps import Batch
from ds_toolkit.config.facts import CHECKED, flag
from ds_toolkit.config.groups import Problem
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.task_flags import TaskFlags
from ds_toolkit.data.examples import Example, Labelled, RowSchema
from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.data.labels import MULTIPLE, REGRESSION, SINGLE, LabelSpace, score_of
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.survey import typical_record
from ds_toolkit.errors import UserError, require_extra
from ds_toolkit.metrics import labels as label_metrics
from ds_toolkit.models.heads import Head
from ds_toolkit.models.inspect.meta_model import without_cache
from ds_toolkit.models.load.build import base_model
from ds_toolkit.models.source import ModelSource
from ds_toolkit.models.stored import cross_encoder
from ds_toolkit.models.stored.files import read_model_json
from ds_toolkit.tasks import stored_head
from ds_toolkit.tasks.base import Loss
from ds_toolkit.tasks.labelled import LabelledTask, labelled_row
from ds_toolkit.tasks.text import padded

logger = logging.getLogger(__name__)


class ClassificationFlags(TaskFlags, task="classification"):
    accepts = ("text_columns", "label_smoothing_factor")

    problem_type: Problem | None = flag(None, "the kind of labels (default: inferred from the rows)", CHECKED)
    label_separator: str | None = flag(None, "the text between the labels in a cell that has several")


class Classification(LabelledTask):
    """Trains a classifier or a regressor."""

    name = "classification"
    head = Head.CLASSIFIER
    flags_class = ClassificationFlags

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        super().__init__(source, settings)
        require_extra("sklearn", "classification")
        self.max_length = self.text_limit()
        self._inherit_flags()
        config = source.config.to_dict()
        # Without rows, as in a plan, the config's count of labels stands.
        self.space = stored_head.space_of(config, ClassificationFlags.of(self.settings).label_separator)
        stored = self.space if source.head is self.head else None
        if training is None and stored is None and settings.do_train is False:
            raise UserError("This model has no trained classifier. Train one first, with --train_file.")
        is_regressor = stored is not None and stored_head.is_regressor(config)
        # A published reranker does not say what its one logit was trained on, so the rows must.
        self.may_be_binary = training is None and self.space.problem == REGRESSION and not is_regressor
        replaces_head = False
        if training is not None:
            self.space, replaces_head = self._choose_labels(training, stored, is_regressor)
            self.store_inputs()
        if replaces_head and stored:
            if source.adapter:
                raise UserError("The adapter's head is for other labels. `ds-toolkit export` it, and train that.")
            logger.info(
                f"The model's head chooses {stored.describe()}, and the rows have {self.space.describe()}, so it is "
                "replaced."
            )
        if self.space.problem == SINGLE and len(self.space.names) < 2:
            raise UserError(f"Every training row has the label {self.space.names[0]!r}. Add rows of other classes.")
        if settings.label_smoothing_factor and self.space.problem != SINGLE:
            raise UserError(f"--label_smoothing_factor is for one class a row, not {self.space.problem}. Drop it.")
        self.settings = self.settings.updated({"problem_type": self.space.problem})
        self.source = replace(self.source, config=self._config(training is not None), replaces_head=replaces_head)

    def _inherit_flags(self) -> None:
        """Take the prefix and the separator of the model's training, where no flag replaces them."""
        names = ["source_prefix"]
        if ClassificationFlags.of(self.settings).problem_type in (None, MULTIPLE):
            names.append("label_separator")
        stored = {name: getattr(self.inputs, name) for name in names if not self.settings.value(name)}
        taken = {name: value for name, value in stored.items() if value and name not in self.settings.given}
        if taken:
            logger.info(f"Reading rows as in training, with its {' and '.join(f'--{name}' for name in taken)}.")
        self.settings = settings = self.settings.updated(taken)
        self.inputs = replace(
            self.inputs,
            source_prefix=settings.source_prefix,
            label_separator=ClassificationFlags.of(settings).label_separator,
        )

    def _choose_labels(self, rows: Source, stored: LabelSpace | None, is_regressor: bool) -> tuple[LabelSpace, bool]:
        """The labels to learn, and whether they need another head than the stored one."""
        resumed = self._resumed_space()
        problem = ClassificationFlags.of(self.settings).problem_type
        columns = self.columns_in(typical_record(rows).fields, rows.name)
        resumes_regression = resumed is not None and resumed.problem == REGRESSION
        prefers_score = problem == REGRESSION if problem else is_regressor and (resumes_regression or not resumed)
        target = self.choose_target(columns, rows.name, prefers_score)
        if target is None:
            raise UserError(f"No column of {rows.name} is recognised as its labels. Name it with --target_column.")
        head = resumed or stored
        found = self.survey_column(
            rows, target, problem or (REGRESSION if target == columns.score else None), head.names if head else ()
        )
        # A run keeps its checkpoint's classes in their order, whatever a new run would make of the rows.
        kept = self._fitting(resumed, found, resumes_regression) if resumed else None
        if kept and resumed and (kept.problem, kept.logits) == (resumed.problem, resumed.logits):
            space, replaces_head = kept, stored is not None and stored.logits != kept.logits
        else:
            kept = self._fitting(stored, found, is_regressor) if stored else None
            space, replaces_head = kept or found, stored is not None and kept is None
        if space.problem == REGRESSION and target == columns.label and columns.score:
            # Of the two columns, a regressor would otherwise read the score.
            self.inputs = replace(self.inputs, target_column=target)
        return space, replaces_head

    def _resumed_space(self) -> LabelSpace | None:
        """The labels of the checkpoint that this run goes on from, if there is one and it is a classifier's."""
        config = read_model_json(self.source.resumed, "config.json") if self.source.resumed else None
        if not config or not config.get("problem_type"):
            return None
        return stored_head.space_of(config, ClassificationFlags.of(self.settings).label_separator)

    def _fitting(self, head: LabelSpace, found: LabelSpace, is_regressor: bool) -> LabelSpace | None:
        """The labels with which this head can learn the rows, if it can."""
        if head.problem != REGRESSION and (kept := stored_head.continued(head, found)):
            return kept
        if head.problem != REGRESSION and not head.has_one_logit:
            return None
        if "problem_type" in self.settings.given and ClassificationFlags.of(self.settings).problem_type:
            return found if found.problem == REGRESSION else None
        return stored_head.on_one_logit(found, is_regressor)

    def _config(self, trains: bool) -> Any:
        config: Any = copy.deepcopy(self.source.config)
        if not self.may_be_binary:
            stored_head.write_space(config, self.space)
        if trains and self.space.problem == REGRESSION:
            # Otherwise `CrossEncoder` would put the predicted number through a sigmoid.
            cross_encoder.set_activation(config, cross_encoder.IDENTITY)
        return self.with_pad_token(config)

    @property
    def score_names(self) -> tuple[str, ...]:
        if self.may_be_binary:
            return (*label_metrics.names_for(self.space), *label_metrics.names_for(stored_head.ZERO_OR_ONE))
        return label_metrics.names_for(self.space)

    def facts(self) -> dict[str, str]:
        facts = {"labels": self.space.describe()}
        return facts | ({"prefix": repr(self.settings.source_prefix)} if self.settings.source_prefix else {})

    def identity(self) -> object:
        return super().identity(), repr(self.space)

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        columns = self.columns_in(fields, source, is_strict=split != "test")
        if len(columns.texts) > 2:
            raise UserError(f"A classifier reads one text or two, and {source} has three. Choose with --text_columns.")
        wants_score = self.space.problem == REGRESSION and not columns.is_target_named
        target = (columns.score if wants_score else None) or columns.label or columns.score
        if target is None and split != "test":
            raise UserError(f"No column of {source} is recognised as its labels. Name it with --target_column.")
        return replace(columns, label=target, score=None).schema(target if split != "test" else None)

    def encode(self, example: Example) -> Row:
        assert isinstance(example, Labelled)
        if given := example.tokens:
            tokens, types = given.unmasked(given.input_ids), given.unmasked(given.token_type_ids or [])
            self.check_vocabulary(tokens)
            cut = max(0, len(tokens) - self.max_length)
            # As when the tokenizer cuts, a closing token stays.
            closing = int(bool(cut) and tokens[-1] in getattr(self.source.tokenizer, "all_special_ids", ()))
            tokens, types = (
                each[: self.max_length - closing] + each[len(each) - closing :] for each in (tokens, types)
            )
        else:
            first, *others = example.texts
            pair = others[0] if others else None
            encoding, cut = self.tokenise(self.max_length, text=self.settings.source_prefix + first, text_pair=pair)
            tokens, types = encoding["input_ids"], encoding.get("token_type_ids", [])
        if self.source.config.is_encoder_decoder and self.source.config.eos_token_id not in tokens:
            raise BadRowError("it has no end token, at which this model classifies. Use the model's tokenizer")
        has_types = any(types) and getattr(self.source.config, "type_vocab_size", 0) > 1
        row = labelled_row(tokens, types if has_types else [], (len(tokens), 0), cut)
        if example.label is not None and self.space.problem == REGRESSION:
            row["score"], row["items"] = score_of(example.label), 1
        elif example.label is not None:
            row["labels"], row["items"] = self.space.indices(example.label), 1
        return row

    def show(self, row: Row) -> str:
        return self.spell(row["input_ids"]) + self.show_target(row)

    def probe_row(self, length: int) -> Row:
        tokens = self.probe_tokens(length, seed=length)
        if self.source.config.is_encoder_decoder:
            tokens[-1] = self.source.config.eos_token_id
        return labelled_row(tokens, [], (length, 0), tokens_cut=0)

    def collate(self, rows: list[Row]) -> Batch:
        rows = rows or [self.probe_row(2)]
        inputs = self.padded_inputs([row["input_ids"] for row in rows])
        if any(row["segments"] for row in rows):
            inputs["token_type_ids"] = padded([row["segments"] or [0] * row["source_size"] for row in rows], 0)
        targets = self._targets([row["labels"] for row in rows], [row.get("score") for row in rows])
        return {"inputs": inputs, "targets": targets, "weights": torch.tensor([float(row["items"]) for row in rows])}

    def _targets(self, labels: list[list[int]], scores: list[float | None]) -> Tensor:
        if self.space.problem == REGRESSION:
            return torch.tensor([score or 0.0 for score in scores])
        if self.space.problem == SINGLE:
            return torch.tensor([each[0] if each else 0 for each in labels])
        targets = torch.zeros(len(labels), len(self.space.names))
        targets[[row for row, each in enumerate(labels) for _ in each], [at for each in labels for at in each]] = 1
        return targets

    def _logits(self, caller: nn.Module, batch: Batch) -> Tensor:
        inputs = {name: tensor.to(self.device) for name, tensor in batch["inputs"].items()}
        output = caller(**inputs, **without_cache(base_model(self.model)))
        logits: Tensor = output.logits.to(self.device, torch.float32)
        return logits

    def _losses(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Each row's loss. Their mean is the loss that transformers' classifiers compute."""
        if self.space.problem == SINGLE:
            return cross_entropy(_for_each_class(logits), targets, reduction="none", label_smoothing=smoothing)
        if self.space.problem == MULTIPLE:
            return binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(dim=1)
        return mse_loss(logits[:, 0], targets, reduction="none")

    def compute_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Loss:
        smoothing = self.settings.label_smoothing_factor if training else 0.0
        losses = self._losses(self._logits(caller, batch), batch["targets"].to(self.device), smoothing)
        return Loss(torch.sum(losses * batch["weights"].to(self.device)))

    def verify(self, model: Any, device: torch.device) -> None:
        super().verify(model, device)
        rows = [self.probe_row(7), self.probe_row(4)]

        def logits(rows: list[Row]) -> Tensor:
            return self._logits(model, self.collate(rows))

        self.require_rows_apart(rows, logits, lambda row: logits([row]))

    def predict(self, rows: list[Row], *, synced_gpus: bool, beams: int | None = None) -> list[Any]:
        return list(self._logits(self.model, self.collate(rows))[: len(rows)].cpu().numpy())

    def _probabilities(self, logits: Tensor) -> Any:
        return (_for_each_class(logits).softmax(dim=-1) if self.space.problem == SINGLE else logits.sigmoid()).numpy()

    def score(self, predictions: list[Any], rows: Rows) -> dict[str, float]:
        known = torch.from_numpy(rows.column("items") > 0)
        if not known.any():
            return {}
        logits = torch.from_numpy(np.stack(predictions))[known]
        targets = self._targets(rows.values("labels"), rows.values("score"))[known]
        loss = {"loss": float(self._losses(logits, targets).double().mean())}
        if not logits.isfinite().all():
            return loss
        if self.space.problem == REGRESSION:
            scores = loss | label_metrics.correlations(logits[:, 0].numpy(), targets.numpy())
            if self.may_be_binary and set(targets.tolist()) <= {0, 1}:
                both, classes = _for_each_class(logits), targets.long()
                scores["loss"] = float(cross_entropy(both.double(), classes))
                scores |= label_metrics.class_scores(stored_head.ZERO_OR_ONE, both.softmax(1).numpy(), classes.numpy())
            return scores
        return loss | label_metrics.class_scores(self.space, self._probabilities(logits), targets.long().numpy())

    def present(self, prediction: Any) -> dict[str, Any]:
        if self.space.problem == REGRESSION:
            return {"prediction": float(prediction[0])}
        probabilities = self._probabilities(torch.from_numpy(prediction)).tolist()
        chances = dict(zip(map(str, self.space.names), probabilities, strict=True))
        chosen = [name for name, chance in chances.items() if chance > 0.5]
        best = max(chances, key=chances.__getitem__)
        return {"prediction": best if self.space.problem == SINGLE else chosen, "probabilities": chances}


def _for_each_class(logits: Tensor) -> Tensor:
    """Put a zero before a lone logit. The softmax of the two is its sigmoid, and their cross-entropy the binary one."""
    return torch.cat([torch.zeros_like(logits), logits], dim=-1) if logits.shape[-1] == 1 else logits
