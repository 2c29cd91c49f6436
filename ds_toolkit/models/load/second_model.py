"""Open a run's second model: a teacher or a reference model. It gets the same token ids as the model being trained."""

from dataclasses import replace

from ds_toolkit.config.groups import ModelSettings
from ds_toolkit.config.settings import Settings
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource, open_model


def second_model_settings(settings: Settings, name: str, load_in_4bit: bool | None) -> Settings:
    """Return a copy of the run's settings for loading the teacher or reference model called `name`.

    With these settings, the model gets no new adapter and is not trained.
    """
    kept = {flag: getattr(settings, flag) for flag in ("trust_remote_code", "attn_implementation")}
    model = vars(ModelSettings(model_name_or_path=name, load_in_4bit=load_in_4bit, **kept))
    idle = ("loraplus_lr_ratio", "device_map", "chat_template", "router_aux_loss_coef", "generation_max_length")
    return settings.updated(model | dict.fromkeys(idle) | {"do_train": False, "reference_model": None})


def open_second_model(settings: Settings, first: ModelSource, flag: str) -> ModelSource:
    """Open a teacher or reference model, and give it the tokenizer of `first`, the model being trained.

    `settings` comes from `second_model_settings`. The model is refused if it cannot read the rows that are tokenised
    for `first`, for example because its vocabulary differs.
    """
    second, name = open_model(settings), f"--{flag} {settings.model_name_or_path}"
    if second.head is not Head.CAUSAL_LM or second.is_encoder:
        raise UserError(f"{name} is not a causal language model. Give a causal language model.")
    if first.tokenizer is not None and second.tokenizer is not None:
        is_same = first.tokenizer.get_vocab() == second.tokenizer.get_vocab()
        is_same &= second.model_vocabulary >= len(first.tokenizer)
    else:
        is_same = first.vocabulary == second.model_vocabulary
    if not is_same:
        raise UserError(
            f"{name} has another vocabulary than the model to train, so their tokens mean different things. Give a "
            "model with the same tokenizer, and add no tokens."
        )
    if second.position_limit and second.position_limit < (settings.max_length or 0):
        raise UserError(f"{name} has {second.position_limit} positions. Set --max_length to that or less.")
    if first.processor and type(second.config) is not type(first.config):
        raise UserError(
            f"{name} is of another kind than the model to train, and cannot take its images. Give a model of the "
            "same architecture."
        )
    return replace(
        second,
        tokenizer=first.tokenizer,
        processor=first.processor,
        keeps_tower=bool(first.processor) or second.keeps_tower,
    )
