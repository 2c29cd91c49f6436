"""A batch and a LoRA adapter for tests that compare gradients."""

import peft
import torch

from tests.support import tiny

TOKENS = torch.randint(3, tiny.VOCABULARY, (2, 40), generator=torch.Generator().manual_seed(0))


def adapted(model, **options):
    """Neither matrix of the adapter starts at zero, so that every term of the gradient counts."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).train()
