"""A small PyTorch module and its data, for tests of `ds_toolkit.Model`, and a plain loop that trains the module."""

import numpy as np
import pandas as pd
import torch
from torch import nn

from ds_toolkit import Model
from tests.support import reference


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.items, self.mix = nn.Embedding(9, 4), nn.Embedding(7, 4), nn.Linear(9, 1)
        self.config = {"width": 4}

    def forward(self, features):
        parts = [self.users(features["user"]), self.items(features["item"]), features["price"][:, None]]
        return self.mix(torch.cat(parts, dim=1).tanh())

    def favourite(self):
        return int(self.items.weight.norm(dim=1).argmax())


def window(seed, rows=23):
    random = np.random.default_rng(seed)
    columns = {
        "user": random.integers(9, size=rows),
        "item": random.integers(7, size=rows),
        "price": random.random(rows),
    }
    return pd.DataFrame(columns | {"clicked": random.integers(2, size=rows)})


def tensors(frame):
    columns = {name: torch.tensor(values.to_numpy()) for name, values in frame.items()}
    return columns | {"price": columns["price"].float()}, columns["clicked"].float()[:, None]


class Plain:
    def __init__(self):
        self.model = Recommender()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), weight_decay=0)

    def loss(self, frame):
        features, clicked = tensors(frame)
        return nn.functional.binary_cross_entropy_with_logits(self.model(features), clicked)

    def epoch(self, frame, rate):
        losses = []
        for start in range(0, len(frame), 11):
            self.optimizer.param_groups[0]["lr"] = rate
            losses.append(self.loss(frame[start : start + 11]))
            losses[-1].backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return torch.stack(losses).mean().item()

    def assert_equals(self, module):
        assert reference.distance(reference.weights(module), reference.weights(self.model)) < 1e-5


def wrapped(module, **flags):
    return Model(module, loss=nn.BCEWithLogitsLoss(), targets="clicked", verbose=False, **flags)
