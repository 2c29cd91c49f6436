"""A sequence classifier with one output, as a reward function."""

from typing import Any

import torch

from ds_toolkit.compat.zero3 import unsharded_construction
from ds_toolkit.config.settings import Settings
from ds_toolkit.errors import UserError
from ds_toolkit.models.build import build_model
from ds_toolkit.models.heads import Head, is_reward_model
from ds_toolkit.models.second_model import frozen_settings
from ds_toolkit.models.source import open_model


class RewardModel:
    """Scores a prompt with its completion, in the model's own tokens. Every rank holds it whole."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, frozen_settings(settings, name, load_in_4bit=None)
        self.source = open_model(self.settings)
        if self.source.head is not Head.CLASSIFIER or self.source.config.num_labels != 1 or not self.source.tokenizer:
            raise UserError(
                f"--reward_funcs {name} is not a classifier with one output and a tokenizer. Train one with --task "
                "reward."
            )
        self.model: Any = None

    def load(self, device: torch.device) -> None:
        if self.model is None:
            with unsharded_construction(), torch.random.fork_rng([]):
                model = build_model(self.source, self.settings, engine_keeps_masters=True, device=device)
            self.model = model.to(device).requires_grad_(False).eval()

    def _tokens(self, record: dict[str, Any], text: str) -> list[int]:
        tokenizer: Any = self.source.tokenizer
        if record["turns"] and tokenizer.chat_template:
            turns = [*record["turns"], {"role": "assistant", "content": text}]
            return list(tokenizer.apply_chat_template(turns, return_dict=False))
        prompt = "\n".join(turn["content"] for turn in record["turns"]) + "\n" if record["turns"] else record["prompt"]
        tokens = tokenizer(prompt + text, verbose=False)["input_ids"]
        # `--task reward` learns its score at an end token.
        is_open = is_reward_model(self.source.config) and tokens[-1:] != [tokenizer.eos_token_id]
        return [*tokens, *[tokenizer.eos_token_id] * is_open]

    @torch.no_grad()
    def score(self, record: dict[str, Any], texts: list[str]) -> list[float]:
        """One text at a time, since a classifier finds a padded row's end by a token that a completion may have."""
        rows, limit = [self._tokens(record, text) for text in texts], self.source.position_limit
        if limit and max(map(len, rows)) > limit:
            raise ValueError(f"a text has {max(map(len, rows))} tokens, and the model has {limit} positions")
        scores = [self.model(input_ids=torch.tensor([row], device=self.model.device)).logits[0, 0] for row in rows]
        return torch.stack(scores).float().tolist()
