"""Tokenises a text as `SentenceTransformer.encode` does, with the same prompt, lower-casing and truncation."""

from dataclasses import dataclass
from typing import Any

from tokenizers import normalizers

from ds_toolkit.models.stored.sentence import SentenceRecipe
from ds_toolkit.tokenize.answer_spans import common_length
from ds_toolkit.tokenize.encoder import Encoder


@dataclass(frozen=True)
class SentenceTokens:
    """Tokenises texts with the prompts and the length limit that a sentence-transformers model stores."""

    encoder: Encoder
    recipe: SentenceRecipe

    def of(self, text: str, role: str) -> tuple[list[int], int]:
        """Tokenise a text after the prompt for its `role`, such as "query" or "document".

        Return the tokens, and the number of tokens that truncation removed.
        """
        prompt, limit = self.recipe.prompts[role], self.encoder.max_length
        if not self.recipe.message_format:
            encoding, cut = self.encoder.tokenise(limit, text=prompt + text)
            return encoding["input_ids"], cut
        tokens = self._through_template(prompt, text)
        if len(tokens) <= limit:
            return tokens, 0
        kept = tokens[-limit:] if self.encoder.tokenizer.truncation_side == "left" else tokens[:limit]
        # Keep the closing tokens that the chat template appends to every text. They are found as the common ending of
        # two different sample texts.
        backwards = (self._through_template(prompt, filler)[::-1] for filler in ("0", "1 2 3 4"))
        closing = min(common_length(*backwards), limit)
        return kept[: limit - closing] + tokens[len(tokens) - closing :], len(tokens) - limit

    def unpooled(self, role: str) -> int:
        """Count the prompt tokens that pooling skips at the start of a text with this `role`, such as "query"."""
        prompt = self.recipe.prompts[role]
        if self.recipe.pools_prompts or self.recipe.message_format or not prompt:
            return 0
        tokens = self.encoder.tokenise(self.encoder.max_length, text=prompt)[0]["input_ids"]
        return len(tokens) - (tokens[-1] in self.encoder.tokenizer.all_special_ids)

    def _through_template(self, prompt: str, text: str) -> list[int]:
        turns = [("system", prompt), ("user", text)] if prompt else [("user", text)]
        is_flat = self.recipe.message_format == "flat"
        messages = [
            {"role": role, "content": content if is_flat else [{"type": "text", "text": content}]}
            for role, content in turns
        ]
        return list(
            self.encoder.tokenizer.apply_chat_template(messages, return_dict=False, tokenizer_kwargs={"verbose": False})
        )


def lower_case(tokenizer: Any) -> None:
    """Make a tokenizer lower-case its texts, as sentence-transformers does for a model with `do_lower_case`."""
    backend = tokenizer.backend_tokenizer
    if backend.normalizer is None:
        backend.normalizer = normalizers.Lowercase()
    elif "A" in backend.normalizer.normalize_str("A"):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), backend.normalizer])
