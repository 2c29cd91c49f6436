"""ROUGE, BLEU and exact match, from 0 to 100."""

import re
from statistics import fmean

from ds_toolkit.errors import require_extra

_ROUGE = ("rouge1", "rouge2", "rougeL")
NAMES = ("rougeL", "bleu", "exact_match", "rouge1", "rouge2")
# Chinese and Japanese have no spaces to split at. NLLB's codes have three letters.
_SPLITTERS = dict.fromkeys(("zh", "zho", "cmn", "yue"), "zh") | dict.fromkeys(("ja", "jpn"), "char")


def require_metrics() -> None:
    for module in ("rouge_score", "sacrebleu"):
        require_extra(module, "metrics", "Scoring generated text")


def text_scores(predictions: list[str], references: list[str], language: str | None) -> dict[str, float]:
    require_metrics()
    # Imported here, because NLTK takes a second that most runs need not spend.
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer
    from sacrebleu import corpus_bleu

    scorer = RougeScorer(_ROUGE, tokenizer=DefaultTokenizer(use_stemmer=True))
    scores = [
        scorer.score(reference, prediction) for prediction, reference in zip(predictions, references, strict=True)
    ]
    rouge = {name: 100 * fmean(score[name].fmeasure for score in scores) for name in _ROUGE}
    splitter = _SPLITTERS.get(re.split("[_-]", (language or "").lower())[0], "13a")
    bleu = corpus_bleu(predictions, [references], tokenize=splitter, force=True).score
    matches = (ours.strip() == theirs.strip() for ours, theirs in zip(predictions, references, strict=True))
    return rouge | {"bleu": bleu, "exact_match": 100 * fmean(matches)}
