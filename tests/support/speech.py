"""A tiny Whisper model that hears one second, clips of tones for it, and plain transformers' loss on them."""

import random

import numpy as np
import soundfile
import torch
import transformers
from tokenizers import pre_tokenizers

RATE, SECONDS = 16_000, 1
_CONTROL = ["startoftranscript", "en", "zh", "de", "translate", "transcribe", "startofprev", "notimestamps"]


def save(folder):
    vocabulary = {
        token: at for at, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa", "<|endoftext|>"])
    }
    special = [f"<|{name}|>" for name in _CONTROL]
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[("Ġ", "a")], extra_special_tokens=special)
    ids = dict(zip(_CONTROL, tokenizer.convert_tokens_to_ids(special), strict=True))
    end = tokenizer.eos_token_id
    marks = {"decoder_start_token_id": ids["startoftranscript"], "begin_suppress_tokens": [vocabulary["Ġ"], end]}
    marks |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), end)
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
    }
    sizes |= {"d_model": 32, "num_mel_bins": 16, "max_source_positions": 50 * SECONDS, "max_target_positions": 48}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(vocab_size=len(tokenizer), init_std=0.2, **sizes, **marks)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **marks,
        max_length=48,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[code] for code in ("en", "zh", "de")},
        task_to_id={name: ids[name] for name in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        suppress_tokens=[*ids.values()],
    )
    extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=SECONDS)
    for part in (model, tokenizer, extractor):
        part.save_pretrained(folder)
    return folder


def tone(pitch, seconds=0.5, rate=RATE):
    times = np.arange(int(seconds * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * pitch * times) * np.hanning(len(times))).astype(np.float32)


def rows(folder, count=23):
    """Each row names its language, and its clip by an absolute path."""
    draw, made = random.Random(count), []
    for at in range(count):
        soundfile.write(path := folder / f"{at}.wav", tone(200 + 130 * at, draw.uniform(0.2, SECONDS)), RATE)
        text = "a" + "".join(draw.choices("bcd", k=draw.choice((1, 4, 17))))
        made.append({"audio": str(path), "text": text, "language": ("en", "de")[at % 2]})
    return made


def features(folder, row):
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    return extractor(
        soundfile.read(row["audio"], dtype="float32")[0], sampling_rate=RATE, return_tensors="pt"
    ).input_features


def loss(folder, model, rows):
    """The mean over all tokens, a row at a time, with the labels of transformers' own recipe."""
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(folder), 0, 0
    for row in rows:
        tokenizer.set_prefix_tokens(language=row["language"], task="transcribe")
        labels = torch.tensor([tokenizer(" " + row["text"]).input_ids[1:]])
        logits = model(input_features=features(folder, row).to(model.dtype), labels=labels).logits
        total, count = (
            total + torch.nn.functional.cross_entropy(logits[0].float(), labels[0], reduction="sum"),
            count + labels.numel(),
        )
    return total / count
