"""Find the size of what a hybrid model's mixers remember of a sequence. Unlike keys and values, it does not grow."""

from typing import Any, NamedTuple

from torch import nn

from ds_toolkit.compat.deepspeed.zero3 import full_shape
from ds_toolkit.compat.transformers.mixers import mixers_of


class StateSize(NamedTuple):
    """The elements that all mixers together keep for one sequence."""

    # The convolutions' last inputs, in the model's dtype, and the scans' states, in fp32.
    convolutions: int
    scans: int

    def nbytes(self, width: int) -> int:
        return width * self.convolutions + 4 * self.scans


def state_size(model: nn.Module) -> StateSize:
    mixers = mixers_of(model).values()
    convolutions = [child for mixer in mixers for child in mixer.children() if isinstance(child, nn.Conv1d)]
    return StateSize(sum(full_shape(conv.weight).numel() for conv in convolutions), sum(map(_scan_elements, mixers)))


def _scan_elements(mixer: Any) -> int:
    if hasattr(mixer, "ssm_state_size"):
        # Mamba has a vector for each channel.
        return int(mixer.intermediate_size * mixer.ssm_state_size)
    if hasattr(mixer, "head_k_dim"):
        # The gated delta rule has a matrix from keys to values for each head.
        return int(mixer.num_v_heads * mixer.head_k_dim * mixer.head_v_dim)
    # Kimi's delta rule has square matrices. A mixer without a decay rate is only a convolution.
    has_decay = any(name.endswith("A_log") for name, _ in mixer.named_parameters())
    return int(mixer.num_heads * mixer.head_dim**2) if has_decay else 0
