"""Finds the labels that a classifier is to learn, and tokenises the classifier's rows."""

import copy
from dataclasses import replace
from typing import Any

from ds_toolkit.config.facts import CHECKED, flag
from ds_toolkit.config.groups import Problem
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.task_flags import TaskFlags
from ds_toolkit.data.examples import Example, Labelled, RowSchema
from ds_toolkit.data.fields import Fields
from ds_toolkit.data.labels import MULTIPLE, REGRESSION, SINGLE, LabelSpace, score_of
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row
from ds_toolkit.data.survey import typical_record
from ds_toolkit.errors import UserError, require_extra
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.models.stored import cross_encoder
from ds_toolkit.models.stored.files import read_model_json
from ds_toolkit.tasks.classification import stored_head
from ds_toolkit.tokenize.labelled import LabelledEncoder, labelled_row
from ds_toolkit.utils.notices import notify


class ClassificationFlags(TaskFlags, task="classification"):
    """The flags of --task classification, which say how the rows' labels are read."""

    accepts = ("text_columns", "label_smoothing_factor")

    problem_type: Problem | None = flag(None, "the kind of labels (default: inferred from the rows)", CHECKED)
    label_separator: str | None = flag(None, "the text between the labels in a cell that has several")


class ClassificationEncoder(LabelledEncoder):
    """Tokenises a row's text or pair of texts, and encodes its target: a class, a set of classes or a number."""

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None) -> None:
        super().__init__(source, settings, Head.CLASSIFIER)
        require_extra("sklearn", "classification")
        self.max_length = self.text_limit()
        self._inherit_flags()
        config = source.config.to_dict()
        # Without training rows, as when the planner has no data, the model's config decides the labels.
        self.space = stored_head.space_of(config, self.flags.label_separator)
        stored = self.space if source.head is Head.CLASSIFIER else None
        if training is None and stored is None and settings.do_train is False:
            raise UserError("This model has no trained classifier. Train one first, with --train_file.")
        is_regressor = stored is not None and stored_head.is_regressor(config)
        # A published reranker does not say whether its one logit is a number or a binary class. The rows decide that.
        self.may_be_binary = training is None and self.space.problem == REGRESSION and not is_regressor
        replaces_head = False
        if training is not None:
            self.space, replaces_head = self._choose_labels(training, stored, is_regressor)
            self.store_inputs()
        if replaces_head and stored:
            self.announce_new_head(f"chooses {stored.describe()}, and the rows have {self.space.describe()}")
        replaces_head |= source.head is Head.TOKEN_CLASSIFIER
        if self.space.problem == SINGLE and len(self.space.names) < 2:
            raise UserError(f"Every training row has the label {self.space.names[0]!r}. Add rows of other classes.")
        if settings.label_smoothing_factor and self.space.problem != SINGLE:
            raise UserError(f"--label_smoothing_factor is for one class a row, not {self.space.problem}. Drop it.")
        self.settings = self.settings.updated({"problem_type": self.space.problem})
        self.source = replace(self.source, config=self._config(training is not None), replaces_head=replaces_head)

    @property
    def flags(self) -> ClassificationFlags:
        return ClassificationFlags.of(self.settings)

    def _inherit_flags(self) -> None:
        """Reuse the --source_prefix and --label_separator that the model was trained with, unless they are given."""
        names = ["source_prefix"]
        if self.flags.problem_type in (None, MULTIPLE):
            names.append("label_separator")
        stored = {name: getattr(self.inputs, name) for name in names if not self.settings.value(name)}
        taken = {name: value for name, value in stored.items() if value and name not in self.settings.given}
        if taken:
            notify(f"Reading rows as in training, with its {' and '.join(f'--{name}' for name in taken)}.")
        self.settings = settings = self.settings.updated(taken)
        self.inputs = replace(
            self.inputs, source_prefix=settings.source_prefix, label_separator=self.flags.label_separator
        )

    def _choose_labels(self, rows: Source, stored: LabelSpace | None, is_regressor: bool) -> tuple[LabelSpace, bool]:
        """Choose the classes (or the regression target) that the classifier will learn from the training `rows`.

        `stored` describes the labels of the model's current head, and is None if the model has no classification head.
        Return the chosen labels, and whether the current head must be replaced by a new head.
        """
        resumed = self._resumed_space()
        problem = self.flags.problem_type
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
        # A resumed run keeps its checkpoint's classes in their order, even if a new run would choose other ones.
        kept = self._fitting(resumed, found, resumes_regression) if resumed else None
        if kept and resumed and (kept.problem, kept.logits) == (resumed.problem, resumed.logits):
            space, replaces_head = kept, stored is not None and stored.logits != kept.logits
        else:
            kept = self._fitting(stored, found, is_regressor) if stored else None
            space, replaces_head = kept or found, stored is not None and kept is None
        if space.problem == REGRESSION and target == columns.label and columns.score:
            # Store the column's name, since a regressor would otherwise read the score column later.
            self.inputs = replace(self.inputs, target_column=target)
        return space, replaces_head

    def _resumed_space(self) -> LabelSpace | None:
        """Return the labels of the classifier checkpoint that this run resumes, or None if it resumes none."""
        config = read_model_json(self.source.resumed, "config.json") if self.source.resumed else None
        if not config or not config.get("problem_type"):
            return None
        return stored_head.space_of(config, self.flags.label_separator)

    def _fitting(self, head: LabelSpace, found: LabelSpace, is_regressor: bool) -> LabelSpace | None:
        """Decide whether an existing classification head can learn the labels in the training rows.

        `head` describes the labels of that head, and `found` describes the labels in the rows. If the head can be kept,
        return the labels to train it with. Otherwise return None.
        """
        if head.problem != REGRESSION and (kept := stored_head.continued(head, found)):
            return kept
        if head.problem != REGRESSION and not head.has_one_logit:
            return None
        if "problem_type" in self.settings.given and self.flags.problem_type:
            return found if found.problem == REGRESSION else None
        return stored_head.on_one_logit(found, is_regressor)

    def _config(self, trains: bool) -> Any:
        config: Any = copy.deepcopy(self.source.config)
        if not self.may_be_binary:
            stored_head.write_space(config, self.space)
        if trains and self.space.problem == REGRESSION:
            # Turn the activation off, because `CrossEncoder` would otherwise put the predicted number through a
            # sigmoid.
            cross_encoder.set_activation(config, cross_encoder.IDENTITY)
        return self.with_pad_token(config)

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
            # Keep a final special token when the row is cut, as the tokenizer's own truncation does.
            closing = int(bool(cut) and tokens[-1] in getattr(self.source.tokenizer, "all_special_ids", ()))
            tokens, types = (ids[: self.max_length - closing] + ids[len(ids) - closing :] for ids in (tokens, types))
        else:
            first, *others = example.texts
            pair = others[0] if others else None
            encoding, cut = self.tokenise(self.max_length, text=self.settings.source_prefix + first, text_pair=pair)
            tokens, types = encoding["input_ids"], encoding.get("token_type_ids", [])
        self.require_end_token(tokens)
        row = labelled_row(tokens, self.used_types(types), (len(tokens), 0), cut)
        if example.label is not None and self.space.problem == REGRESSION:
            row["score"], row["items"] = score_of(example.label), 1
        elif example.label is not None:
            row["labels"], row["items"] = self.space.indices(example.label), 1
        return row

    def show(self, row: Row) -> str:
        return self.spell(row["input_ids"]) + self.show_target(row)

    def probe_row(self, length: int) -> Row:
        return self.classifier_probe(length)
