"""Computes classification and regression metrics, which range from 0 (or -1) to 1.

A metric is left out if it is undefined for the given rows, as AUC is when all targets are equal.
"""

from typing import Any

import numpy as np

from ds_toolkit.data.labels import MULTIPLE, REGRESSION, SINGLE, LabelSpace


def names_for(space: LabelSpace) -> tuple[str, ...]:
    """Return the names of the metrics for this kind of labels: single-label, multi-label or regression."""
    if space.problem == SINGLE:
        return ("accuracy", "f1", "auc") if len(space.names) == 2 else ("accuracy", "f1")
    return ("spearman", "pearson") if space.problem == REGRESSION else ("f1", "f1_micro", "accuracy", "auc")


def correlations(predictions: Any, targets: Any) -> dict[str, float]:
    # SciPy and scikit-learn are imported on use, because they are optional extras and take a second to import.
    from scipy.stats import pearsonr, spearmanr

    if not (np.ptp(predictions) and np.ptp(targets)):
        return {}
    return {"spearman": float(spearmanr(predictions, targets)[0]), "pearson": float(pearsonr(predictions, targets)[0])}


def class_scores(space: LabelSpace, probabilities: Any, targets: Any) -> dict[str, float]:
    """Return the accuracy, the F1 score and, where it is defined, the AUC of predicted class probabilities.

    For binary classification, F1 treats the second class as the positive class. Otherwise it is the macro F1.
    """
    from sklearn.metrics import accuracy_score, f1_score, roc_auc_score

    is_binary = space.problem == SINGLE and len(space.names) == 2
    predicted = probabilities > 0.5 if space.problem == MULTIPLE else probabilities.argmax(axis=1)
    scores = {
        "accuracy": accuracy_score(targets, predicted),
        "f1": f1_score(targets, predicted, average="binary" if is_binary else "macro", zero_division=0),
    }
    if is_binary and np.ptp(targets):
        scores["auc"] = roc_auc_score(targets, probabilities[:, 1])
    if space.problem == MULTIPLE:
        scores["f1_micro"] = f1_score(targets, predicted, average="micro", zero_division=0)
        if len(varied := np.flatnonzero(np.ptp(targets, axis=0))):
            scores["auc"] = np.mean([roc_auc_score(targets[:, index], probabilities[:, index]) for index in varied])
    return {name: float(value) for name, value in scores.items()}
