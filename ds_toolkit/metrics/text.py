"""Scores generated text with ROUGE, BLEU and exact match, each from 0 to 100, in any writing system."""

import re
import unicodedata
from statistics import fmean
from types import SimpleNamespace

from ds_toolkit.errors import require_extra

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
    require_metrics()
    # Imported on use, because rouge_score imports NLTK, which takes a second and which most runs do not need.
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer
    from sacrebleu import corpus_bleu

    english = DefaultTokenizer(use_stemmer=True)

    def tokenize(text: str) -> list[str]:
        """Split a text into words, and stem the ASCII words.

        Stemming is done by rouge_score's tokenizer. A word with non-ASCII letters is kept as it is, because that
        tokenizer would drop those letters.
        """
        return [stem for word in _words_of(text) for stem in (english.tokenize(word) if word.isascii() else [word])]

    scorer = RougeScorer(_ROUGE, tokenizer=SimpleNamespace(tokenize=tokenize))
    scores = [scorer.score(*pair) for pair in zip(references, predictions, strict=True)]
    rouge = {name: 100 * fmean(score[name].fmeasure for score in scores) for name in _ROUGE}
    bleu = corpus_bleu(predictions, [references], tokenize=_bleu_tokenizer(references, language), force=True).score
    matches = (text.strip() == reference.strip() for text, reference in zip(predictions, references, strict=True))
    return rouge | {"bleu": bleu, "exact_match": 100 * fmean(matches)}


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
