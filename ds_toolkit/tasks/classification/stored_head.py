"""Reads and writes the labels in a classifier's config, and decides whether a saved head suits new training rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ds_toolkit.data.fields import number_of
from ds_toolkit.data.labels import MULTIPLE, REGRESSION, SINGLE, LabelSpace, as_negative_and_positive
from ds_toolkit.models.heads import REWARD_LABEL

# For a binary classifier with one logit, `id2label` names the positive class. This config entry names the negative one.
NEGATIVE_LABEL = "negative_label"
ZERO_OR_ONE = LabelSpace(SINGLE, ("0", "1"), has_one_logit=True)


def space_of(config: Mapping[str, Any], separator: str | None) -> LabelSpace:
    """Return the labels (the problem type and the class names) that a classifier's config dictionary describes."""
    labels = config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}
    names = tuple(str(labels[key]) for key in sorted(labels, key=int))
    problem = config.get("problem_type") or (REGRESSION if len(names) == 1 else SINGLE)
    if problem == MULTIPLE and len(names) == 1 and config.get(NEGATIVE_LABEL):
        return LabelSpace(SINGLE, (str(config[NEGATIVE_LABEL]), *names), has_one_logit=True)
    return LabelSpace(problem, () if problem == REGRESSION else names, separator)


def write_space(config: Any, space: LabelSpace) -> None:
    """Write the labels of `space` into a model's config.

    They are written so that plain transformers computes the same loss and the same probabilities as this toolkit.
    """
    names = [str(name) for name in space.names] or ["score"]
    config.problem_type = space.problem
    if space.has_one_logit:
        # This is transformers' name for a sigmoid with binary cross-entropy.
        config.problem_type = MULTIPLE
        setattr(config, NEGATIVE_LABEL, names.pop(0))
    elif hasattr(config, NEGATIVE_LABEL):
        setattr(config, NEGATIVE_LABEL, None)
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}


def is_regressor(config: Mapping[str, Any]) -> bool:
    """Whether a classifier's config says that the model predicts a quantity.

    The result is false for a reranker or a reward model, because their single output is log-odds.
    """
    return config.get("problem_type") == REGRESSION and REWARD_LABEL not in (config.get("id2label") or {}).values()


def continued(stored: LabelSpace, found: LabelSpace) -> LabelSpace | None:
    """Decide whether a saved classification head can go on training on new rows, with each logit keeping its meaning.

    `stored` describes the head's classes, and `found` describes the labels in the rows. If the head can be kept, return
    the labels to train it with. Otherwise return None.
    """
    indices = [stored.find(name) for name in found.names]
    knows_all = stored.problem == found.problem and None not in indices
    if stored.is_unnamed and len(stored.names) == len(found.names) and not stored.has_one_logit:
        # The head's classes have only default names, so they take the names that the rows use.
        if knows_all and len(set(indices)) == len(indices):
            return replace(found, names=tuple(found.names[indices.index(logit)] for logit in range(len(indices))))
        if stored.names[0].startswith("LABEL_"):
            return found
    return stored if knows_all else None


def on_one_logit(found: LabelSpace, is_regression: bool) -> LabelSpace | None:
    """Express the `found` labels in a form that a head with a single logit can learn: two classes, or a number.

    Return None if that is impossible, as with three named classes. The labels 0 and 1 fit both forms. They become
    numbers if `is_regression` is true, and two classes otherwise.
    """
    if found.problem == REGRESSION:
        return ZERO_OR_ONE if found.is_zero_or_one and not is_regression else found
    if found.problem != SINGLE:
        return None
    are_numbers = all(number_of(name) is not None for name in found.names)
    if (names := as_negative_and_positive(found.names)) and not (are_numbers and is_regression):
        return LabelSpace(SINGLE, names, has_one_logit=True)
    return LabelSpace(REGRESSION) if are_numbers and len(found.names) > 1 else None
