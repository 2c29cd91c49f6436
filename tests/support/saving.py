"""Looking at a run's model as it is saved, and loading the result with plain libraries."""

import contextlib
import re

import torch

from ds_toolkit.checkpoints.model import model_files
from ds_toolkit.compat.deepspeed.zero3 import gathered
from ds_toolkit.train.saving.checkpointer import Checkpointer
from ds_toolkit.train.trainer import StepTrainer

TOKENS = torch.arange(3, 40)[None]


@torch.no_grad()
def logits(model):
    decoder = {"decoder_input_ids": TOKENS[:, :9]} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=TOKENS, **decoder).logits.float()


def keep_last_logits(path):
    """In a rank: store the logits of the model in the engine, once it has been saved."""
    save = Checkpointer.save_model

    def saving(checkpointer):
        files, model = save(checkpointer), checkpointer.model
        with model.inferring():
            found = logits(model.network)
        if model.job.world.is_main:
            torch.save(found, path)
        return files

    Checkpointer.save_model = saving


def keep_routing_biases(folder):
    """In a rank: store the routing biases that its model has when an evaluation starts."""
    assess = StepTrainer.assess

    def assessing(trainer, *others):
        model = trainer.network
        biases = {name: each for name, each in model.state_dict(keep_vars=True).items() if "e_score" in name}
        with gathered(biases.values()):
            copies = {name: each.detach().clone() for name, each in biases.items()}
        torch.save(copies, folder / f"biases-{trainer.job.world.rank}.pt")
        return assess(trainer, *others)

    StepTrainer.assess = assessing


def spoil_conversion(change, setter=setattr):
    """Pass the tensors of a full model through `change` on their way to the files."""
    convert = model_files.revert_weight_conversion
    setter(model_files, "revert_weight_conversion", lambda *arguments: change(convert(*arguments)))


def without_head(tensors):
    return {name: tensor for name, tensor in tensors.items() if name != "lm_head.weight"}


def lose_the_head():
    spoil_conversion(without_head)


def save_a_stale_checkpoint():
    """In a rank: take the first checkpoint for the current weights when the model is saved."""
    save = Checkpointer.save_model

    def saving(checkpointer):
        checkpointer.current = type(checkpointer.current)(checkpointer.storage.root / "checkpoint-2")
        return save(checkpointer)

    Checkpointer.save_model = saving


def card_code(folder):
    return re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]


def run_card(folder):
    """Run the example in a folder's card, and return its variables."""
    variables = {}
    with contextlib.chdir(folder.parent):
        exec(card_code(folder), variables)
    return variables
