"""Says of a score whether a lower or a higher value is better."""

_LOWER_IS_BETTER = ("loss", "no_label", "wer", "cer")
# Of any other score, such as a user's own, it is not known which way is better.
HIGHER_IS_BETTER = (
    *("accuracy", "mean_token_accuracy", "f1", "f1_micro", "auc", "spearman", "pearson", "precision", "recall"),
    *("ndcg_at_10", "mrr_at_10", "map"),
    *("rouge1", "rouge2", "rougeL", "bleu", "exact_match", "final_number"),
    *("reward", "rewards/accuracies", "rewards/margins"),
)


def is_lower_better(name: str) -> bool:
    """Whether this score counts errors. Its name may have a prefix, as in `eval_wiki_loss`."""
    return name.endswith("loss") or f"_{name}".endswith(tuple(f"_{score}" for score in _LOWER_IS_BETTER))
