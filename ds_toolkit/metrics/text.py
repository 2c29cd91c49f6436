"""Scores generated text with ROUGE, BLEU and exact match, each from 0 to 100."""

from statistics import fmean
from types import SimpleNamespace

from ds_toolkit.errors import require_extra
from ds_toolkit.metrics.words import bleu_tokenizer, words_of

_ROUGE = ("rouge1", "rouge2", "rougeL")
NAMES = ("rougeL", "bleu", "exact_match", "rouge1", "rouge2")


def require_metrics() -> None:
    for module in ("rouge_score", "sacrebleu"):
        require_extra(module, "metrics", "Scoring generated text")


def text_scores(predictions: list[str], references: list[str], language: str | None) -> dict[str, float]:
    require_metrics()
    # Imported on use, because rouge_score imports NLTK, which takes a second and which most runs do not need.
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer
    from sacrebleu import corpus_bleu

    english = DefaultTokenizer(use_stemmer=True)

    def tokenize(text: str) -> list[str]:
        """Split a text into words, and stem the ASCII ones. rouge_score's tokenizer drops non-ASCII letters."""
        return [stem for word in words_of(text) for stem in (english.tokenize(word) if word.isascii() else [word])]

    scorer = RougeScorer(_ROUGE, tokenizer=SimpleNamespace(tokenize=tokenize))
    scores = [scorer.score(*pair) for pair in zip(references, predictions, strict=True)]
    rouge = {name: 100 * fmean(score[name].fmeasure for score in scores) for name in _ROUGE}
    bleu = corpus_bleu(predictions, [references], tokenize=bleu_tokenizer(references, language), force=True).score
    matches = (text.strip() == reference.strip() for text, reference in zip(predictions, references, strict=True))
    return rouge | {"bleu": bleu, "exact_match": 100 * fmean(matches)}
