"""ROUGE, BLEU and exact match, from 0 to 100."""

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
    # Imported here, because NLTK takes a second that most runs need not spend.
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer
    from sacrebleu import corpus_bleu

    english = DefaultTokenizer(use_stemmer=True)

    def tokenize(text: str) -> list[str]:
        """Stem English words. The package's tokenizer would drop every letter that is not ASCII."""
        return [stem for word in words_of(text) for stem in (english.tokenize(word) if word.isascii() else [word])]

    scorer = RougeScorer(_ROUGE, tokenizer=SimpleNamespace(tokenize=tokenize))
    scores = [
        scorer.score(reference, prediction) for prediction, reference in zip(predictions, references, strict=True)
    ]
    rouge = {name: 100 * fmean(score[name].fmeasure for score in scores) for name in _ROUGE}
    bleu = corpus_bleu(predictions, [references], tokenize=bleu_tokenizer(references, language), force=True).score
    matches = (ours.strip() == theirs.strip() for ours, theirs in zip(predictions, references, strict=True))
    return rouge | {"bleu": bleu, "exact_match": 100 * fmean(matches)}
