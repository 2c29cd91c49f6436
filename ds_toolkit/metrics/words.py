"""Splits text in any script into the words that ROUGE and BLEU count."""

import re
import unicodedata

# Chinese characters, and the other scripts that have no spaces: Japanese kana, Thai, Lao, Burmese and Khmer.
_CHINESE = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
_OTHER_UNSPACED = re.compile("[\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")
# The sacrebleu tokenizer for each language code. The three-letter codes are NLLB's.
_BLEU_TOKENIZERS = {
    **dict.fromkeys(("zh", "zho", "cmn", "yue"), "zh"),
    **dict.fromkeys(("ja", "jpn", "th", "tha", "lo", "lao", "my", "mya", "km", "khm"), "char"),
}


def words_of(text: str) -> list[str]:
    """Return the text's runs of letters and digits, in lower case.

    In scripts without spaces, each character is a word.
    """
    kept = "".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in text.lower())
    return _OTHER_UNSPACED.sub(r" \g<0> ", _CHINESE.sub(r" \g<0> ", kept)).split()


def bleu_tokenizer(references: list[str], language: str | None) -> str:
    """Return the name of the sacrebleu tokenizer for `language`.

    If no language is given, choose by the script in which most words of the references are written.
    """
    if language:
        return _BLEU_TOKENIZERS.get(re.split("[_-]", language.lower())[0], "13a")
    text = " ".join(references)
    chinese, others = len(_CHINESE.findall(text)), len(_OTHER_UNSPACED.findall(text))
    if 2 * (chinese + others) <= len(words_of(text)):
        return "13a"
    return "char" if others else "zh"
