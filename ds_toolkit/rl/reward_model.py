"""Use a sequence classifier with one output as a reward function."""

import unicodedata
from typing import Any

import torch

from ds_toolkit.compat.deepspeed.zero3 import unsharded_construction
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import Chat, Pair
from ds_toolkit.data.fields import by_plain_name, is_blank, text_in
from ds_toolkit.data.schemas.chats import tools_in, turn, with_system
from ds_toolkit.data.schemas.prompts import is_continued
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head, is_reward_model
from ds_toolkit.models.load.build import build_model
from ds_toolkit.models.load.second_model import second_model_settings
from ds_toolkit.models.source import open_model
from ds_toolkit.tokenize.chat import ChatEncoder
from ds_toolkit.tokenize.prompt_format import PromptFormat, restore_training_template
from ds_toolkit.tokenize.sequences import PlainEncoder


class RewardModel:
    """Scores a prompt and its completion with a pretrained reward model. Every rank holds a full copy of the model."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, second_model_settings(settings, name, load_in_4bit=None)
        self.source = open_model(self.settings)
        if self.source.head is not Head.CLASSIFIER or self.source.config.num_labels != 1 or not self.source.tokenizer:
            raise UserError(
                f"--reward_funcs {name} is not a classifier with one output and a tokenizer. Train one with --task "
                "reward."
            )
        self.format = PromptFormat.stored_in(self.source)
        restore_training_template(self.source.tokenizer)
        self._chats = ChatEncoder(self.source.tokenizer, self.format.flags.get("chat_template_kwargs", {}))
        self.model: Any = None

    def load(self, device: torch.device) -> None:
        if self.model is None:
            with unsharded_construction(), torch.random.fork_rng([]):
                model = build_model(self.source, self.settings, engine_keeps_masters=True, device=device)
            self.model = model.to(device).requires_grad_(False).eval()

    def _tokens(self, record: dict[str, Any], text: str) -> list[int]:
        """Tokenise the prompt in `record` with the completion `text`, for the reward model.

        If the reward model's folder stores the prompt format that the model was trained with, that format is used.
        """
        if self.format.prompt_kind is None:
            return self._default_tokens(record, text)
        flags = self.format.flags
        prefix = flags.get("source_prefix", "")
        if self.format.prompt_kind != "chat":
            # The turns already start with the policy's prefix. Remove it if it equals the reward model's prefix, which
            # would otherwise appear twice.
            source = _as_text(record).removeprefix(prefix if record["turns"] else "")
            prompt, answer = PlainEncoder(self.source.tokenizer, prefix).pair(
                Pair(source, text, is_prompt=self.format.prompt_kind == "text")
            )
            return prompt + answer
        *history, last = record["turns"] or [turn("user", record["prompt"])]
        if last["role"] == "user":
            last = last | {"content": prefix + last["content"].removeprefix(prefix if record["turns"] else "")}
        columns, turns = by_plain_name(record["columns"]), [*history, last, turn("assistant", text)]
        system = text_in(columns, "system") if not is_blank(columns.get("system")) else flags.get("system_prompt", "")
        chat = Chat(turns, tools_in(columns), first_learnt=len(turns))
        return self._chats.encode(with_system(chat, unicodedata.normalize("NFC", system)))[-1].tokens

    def _default_tokens(self, record: dict[str, Any], text: str) -> list[int]:
        """Tokenise a prompt and its completion as TRL does, for a reward model that has no stored prompt format.

        A chat goes through the reward model's chat template, if there is one. Otherwise the prompt and the completion
        are joined as plain text.
        """
        tokenizer: Any = self.source.tokenizer
        if record["turns"] and tokenizer.chat_template:
            return list(tokenizer.apply_chat_template([*record["turns"], turn("assistant", text)], return_dict=False))
        tokens = tokenizer(_as_text(record) + text, verbose=False)["input_ids"]
        # A model trained with `--task reward` reads its score at an end token.
        needs_end_token = is_reward_model(self.source.config) and tokens[-1:] != [tokenizer.eos_token_id]
        return [*tokens, tokenizer.eos_token_id] if needs_end_token else list(tokens)

    def has_room_after(self, record: dict[str, Any]) -> bool:
        """Whether the prompt in `record`, plus a one-token completion, fits the reward model's context length."""
        limit = self.source.position_limit
        return not limit or len(self._tokens(record, "a")) <= limit

    @torch.no_grad()
    def score(self, record: dict[str, Any], texts: list[str]) -> list[float]:
        """Return the reward of each completion in `texts`, for the prompt in `record`.

        Each completion gets a separate forward pass. In a padded batch, a classifier finds each row's end by looking
        for the padding token, which would go wrong if a completion contained that token.
        """
        rows, limit = [self._tokens(record, text) for text in texts], self.source.position_limit
        if limit and max(map(len, rows)) > limit:
            raise ValueError(f"a text has {max(map(len, rows))} tokens, and the model has {limit} positions")
        scores = [self.model(input_ids=torch.tensor([row], device=self.model.device)).logits[0, 0] for row in rows]
        return torch.stack(scores).float().tolist()


def _as_text(record: dict[str, Any]) -> str:
    """Return the prompt in `record` as plain text, to which a completion can be appended.

    A prompt such as a question ends with a line break, which separates it from the answer. No line break is added if
    the completion is meant to continue the prompt's text directly.
    """
    if record["turns"]:
        return "".join(f"{message['content']}\n" for message in record["turns"])
    prompt: str = record["prompt"]
    return prompt if is_continued(record) or prompt[-1:].isspace() else prompt + "\n"
