"""torch's operations on lists of tensors, which launch a few kernels for a whole list. Their names are private."""

import torch

divide_in_place = torch._foreach_div_
