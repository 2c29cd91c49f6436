"""Reading the labels of a stored classifier's head, and deciding whether that head can learn the new rows."""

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
    """Return the labels of a classifier's config, which is given as a dictionary."""
    labels = config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}
    names = tuple(str(labels[key]) for key in sorted(labels, key=int))
    problem = config.get("problem_type") or (REGRESSION if len(names) == 1 else SINGLE)
    if problem == MULTIPLE and len(names) == 1 and config.get(NEGATIVE_LABEL):
        return LabelSpace(SINGLE, (str(config[NEGATIVE_LABEL]), *names), has_one_logit=True)
    return LabelSpace(problem, () if problem == REGRESSION else names, separator)


def write_space(config: Any, space: LabelSpace) -> None:
    """Describe the labels in a config, so that transformers computes the same loss and the same probabilities."""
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
    """Whether a config says that its head predicts a quantity. A reranker or a reward model predicts log-odds."""
    return config.get("problem_type") == REGRESSION and REWARD_LABEL not in (config.get("id2label") or {}).values()


def continued(stored: LabelSpace, found: LabelSpace) -> LabelSpace | None:
    """Return the labels to train with if the `stored` head is kept for rows that have the `found` labels.

    Return None if keeping the head would change the meaning of one of its logits.
    """
    if stored.problem == found.problem == REGRESSION:
        return stored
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
    """Return the labels to train with if the head has a single logit: two classes, or a number to predict.

    Return None if one logit cannot represent the `found` labels. With `is_regression`, the labels 0 and 1 are treated
    as numbers and not as two classes.
    """
    if found.problem == REGRESSION:
        return ZERO_OR_ONE if found.is_zero_or_one and not is_regression else found
    if found.problem != SINGLE:
        return None
    are_numbers = all(number_of(name) is not None for name in found.names)
    if (names := as_negative_and_positive(found.names)) and not (are_numbers and is_regression):
        return LabelSpace(SINGLE, names, has_one_logit=True)
    return LabelSpace(REGRESSION) if are_numbers and len(found.names) > 1 else None
