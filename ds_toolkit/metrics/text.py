"""Scores generated text with ROUGE, BLEU and exact match, each from 0 to 100, in any writing system."""

import re
import unicodedata
from types import SimpleNamespace

import numpy as np

from ds_toolkit.errors import require_extra
from ds_toolkit.metrics.scorer import Indices, Scorer

_ROUGE = ("rouge1", "rouge2", "rougeL")
NAMES = ("rougeL", "bleu", "exact_match", "rouge1", "rouge2")
# Chinese characters, and the other scripts that have no spaces: Japanese kana, Thai, Lao, Burmese and Khmer.
_CHINESE = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
_OTHER_UNSPACED = re.compile("[\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")
# The sacrebleu tokenizer for each language code. The three-letter codes are NLLB's.
_BLEU_TOKENIZERS = {
    **dict.fromkeys(("zh", "zho", "cmn", "yue"), "zh"),
    **dict.fromkeys(("ja", "jpn", "th", "tha", "lo", "lao", "my", "mya", "km", "khm"), "char"),
}


def require_metrics() -> None:
    for module in ("rouge_score", "sacrebleu"):
        require_extra(module, "metrics", "Scoring generated text")


def text_scores(predictions: list[str], references: list[str], language: str | None) -> dict[str, float]:
    return text_scorer(predictions, references, language)(np.arange(len(predictions)))


def text_scorer(predictions: list[str], references: list[str], language: str | None) -> Scorer:
    require_metrics()
    # Imported on use, because rouge_score imports NLTK, which takes a second and which most runs do not need.
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer
    from sacrebleu import BLEU

    english = DefaultTokenizer(use_stemmer=True)

    def tokenize(text: str) -> list[str]:
        """Split a text into words, and stem the ASCII words.

        Stemming is done by rouge_score's tokenizer. A word with non-ASCII letters is kept as it is, because that
        tokenizer would drop those letters.
        """
        return [stem for word in _words_of(text) for stem in (english.tokenize(word) if word.isascii() else [word])]

    rouge = RougeScorer(_ROUGE, tokenizer=SimpleNamespace(tokenize=tokenize))
    bleu = BLEU(tokenize=_bleu_tokenizer(references, language), force=True)
    by_row = []
    for text, reference in zip(predictions, references, strict=True):
        overlaps, grams = rouge.score(reference, text), bleu.corpus_score([text], [[reference]])
        means = [*(overlaps[name].fmeasure for name in _ROUGE), text.strip() == reference.strip()]
        by_row.append([*means, grams.sys_len, grams.ref_len, *grams.counts, *grams.totals])
    all_means, all_counts = np.split(np.array(by_row, np.float64), [len(_ROUGE) + 1], axis=1)

    def score(indices: Indices) -> dict[str, float]:
        *rouges, exact_match = (100 * all_means[indices].mean(axis=0)).tolist()
        # BLEU is no mean over rows. It is computed from the summed lengths and n-gram counts.
        length, reference_length, *grams = all_counts[indices].sum(axis=0).astype(int).tolist()
        order = bleu.max_ngram_order
        corpus = BLEU.compute_bleu(grams[:order], grams[order:], length, reference_length, bleu.smooth_method)
        return dict(zip(_ROUGE, rouges, strict=True)) | {"bleu": corpus.score, "exact_match": exact_match}

    return score


def _words_of(text: str) -> list[str]:
    """Split a text into lower-case words, which are runs of letters and digits.

    In writing systems without spaces, such as Chinese, each character counts as a word.
    """
    kept = "".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in text.lower())
    return _OTHER_UNSPACED.sub(r" \g<0> ", _CHINESE.sub(r" \g<0> ", kept)).split()


def _bleu_tokenizer(references: list[str], language: str | None) -> str:
    """Return the name of the sacrebleu tokenizer for `language`.

    If no language is given, choose by the script in which most words of the references are written.
    """
    if language:
        return _BLEU_TOKENIZERS.get(re.split("[_-]", language.lower())[0], "13a")
    text = " ".join(references)
    chinese, others = len(_CHINESE.findall(text)), len(_OTHER_UNSPACED.findall(text))
    if 2 * (chinese + others) <= len(_words_of(text)):
        return "13a"
    return "char" if others else "zh"
