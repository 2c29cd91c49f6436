"""Scores of classes and numbers, from 0 (or -1) to 1. One that the rows leave undefined is left out."""

from typing import Any

import numpy as np

from ds_toolkit.data.labels import MULTIPLE, REGRESSION, SINGLE, LabelSpace


def names_for(space: LabelSpace) -> tuple[str, ...]:
    if space.problem == SINGLE:
        return ("accuracy", "f1", "auc") if len(space.names) == 2 else ("accuracy", "f1")
    return ("spearman", "pearson") if space.problem == REGRESSION else ("f1", "f1_micro", "accuracy", "auc")


def correlations(found: Any, wanted: Any) -> dict[str, float]:
    # Imported here, like scikit-learn below: they are extras, and take a second.
    from scipy.stats import pearsonr, spearmanr

    if not (np.ptp(found) and np.ptp(wanted)):
        return {}
    return {"spearman": float(spearmanr(found, wanted)[0]), "pearson": float(pearsonr(found, wanted)[0])}


def class_scores(space: LabelSpace, probabilities: Any, wanted: Any) -> dict[str, float]:
    """Score predicted classes. F1 is the second class's if there are two, and otherwise the mean over classes."""
    from sklearn.metrics import accuracy_score, f1_score, roc_auc_score

    is_binary = space.problem == SINGLE and len(space.names) == 2
    chosen = probabilities > 0.5 if space.problem == MULTIPLE else probabilities.argmax(axis=1)
    scores = {
        "accuracy": accuracy_score(wanted, chosen),
        "f1": f1_score(wanted, chosen, average="binary" if is_binary else "macro", zero_division=0),
    }
    if is_binary and np.ptp(wanted):
        scores["auc"] = roc_auc_score(wanted, probabilities[:, 1])
    if space.problem == MULTIPLE:
        scores["f1_micro"] = f1_score(wanted, chosen, average="micro", zero_division=0)
        if len(varied := np.flatnonzero(np.ptp(wanted, axis=0))):
            scores["auc"] = np.mean([roc_auc_score(wanted[:, at], probabilities[:, at]) for at in varied])
    return {name: float(value) for name, value in scores.items()}
