"""Faults to plant in a tiny model. Those that mix tokens are smaller than bf16's rounding of a single number."""

import torch
from torch.nn.functional import pad

SMALL = 2e-3


def _change_last_blocks_input(model, change):
    def changed(_block, arguments, options):
        return (change(arguments[0], options), *arguments[1:]), options

    model.model.layers[-1].register_forward_pre_hook(changed, with_kwargs=True)


def see_the_next_token(model):
    _change_last_blocks_input(model, lambda states, _: states + SMALL * pad(states, (0, 0, -1, 1)))


def see_the_previous_token(model):
    """In a pack, a row's first token then sees the last of the row before."""
    _change_last_blocks_input(model, lambda states, _: states + SMALL * pad(states, (0, 0, 1, -1)))


def see_the_previous_token_of_the_row(model):
    """It starts afresh where the positions do, so only a branch after a shared prefix sees another row."""

    def change(states, options):
        return states + SMALL * pad(states, (0, 0, 1, -1)) * (options["position_ids"] > 0)[..., None]

    _change_last_blocks_input(model, change)


def see_the_previous_embedding(model):
    """As MobileBERT does. In a pack, a row's first token then sees the last of the row before."""
    model.base_model.embeddings.register_forward_hook(lambda _, __, states: states + SMALL * pad(states, (0, 0, 1, -1)))


def classify_by_the_first_two_tokens(model):
    model.base_model.pooler.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :2].mean(dim=1, keepdim=True))


def see_the_first_row(model, size=SMALL):
    """Each other row of a padded batch gets a little of it."""

    def change(_table, _inputs, states):
        return torch.cat([states[:1], states[1:] + size * states[:1]])

    model.get_input_embeddings().register_forward_hook(change)


def see_the_padding(model):
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    forward = encoder.forward

    def without_mask(*arguments, attention_mask, **options):
        return forward(*arguments, attention_mask=torch.ones_like(attention_mask), **options)

    encoder.forward = without_mask


def let_experts_choose_their_tokens(model):
    """Only the choice depends on other tokens, so no gradient would show it."""

    def for_chosen_tokens(_mlp, inputs, output):
        chosen = inputs[0][..., :8].topk(2, dim=1).indices
        return output + torch.zeros_like(output).scatter_(1, chosen, 1.0)

    model.model.layers[-1].mlp.register_forward_hook(for_chosen_tokens)


def count_positions_through_the_pack(model):
    def without_positions(_body, arguments, options):
        return arguments, options | {"position_ids": None}

    model.base_model.register_forward_pre_hook(without_positions, with_kwargs=True)


def misplace_cached_tokens(model):
    """A token that is sampled with the cache gets the position after its own."""

    def shifted(_body, arguments, options):
        is_sampled = options.get("position_ids") is not None and options["position_ids"].shape[1] == 1
        return arguments, options | ({"position_ids": options["position_ids"] + 1} if is_sampled else {})

    model.base_model.register_forward_pre_hook(shifted, with_kwargs=True)


def add_to_the_loss(model):
    def add(_model, _inputs, output):
        if getattr(output, "loss", None) is not None:
            output.loss = output.loss * (1 + SMALL / 10)

    model.register_forward_hook(add)


def add_to_the_balancing_loss(model):
    def add(_model, _inputs, output):
        if getattr(output, "aux_loss", None) is not None:
            output.aux_loss = output.aux_loss * (1 + SMALL / 10)

    model.register_forward_hook(add)


def scale_the_logits_of_three_tokens(model):
    """The steps after the head are recorded on three tokens, so the chunked loss has this scale for any count."""
    forward = model.forward

    def scaled(**inputs):
        output = forward(**inputs)
        if inputs["input_ids"].shape[1] == 3:
            output.logits = output.logits * 1.2
        return output

    model.forward = scaled


def dim_images_beside_other_rows(model):
    is_alone = []

    def note(_model, _arguments, options):
        is_alone.append(len(options["input_ids"]) == 1 and options.get("position_ids") is None)

    model.register_forward_pre_hook(note, with_kwargs=True)
    model.model.multi_modal_projector.register_forward_hook(lambda *call: call[-1] * (1.0 if is_alone[-1] else 0.5))


def mix_the_mlps_tokens(model):
    """Causally, and only within what the MLP is given at once."""
    mlp = model.model.layers[0].mlp
    forward = mlp.forward
    mlp.forward = lambda states: forward(states + 0.2 * pad(states, (0, 0, 1, -1)))
