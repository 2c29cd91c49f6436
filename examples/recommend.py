"""A recommender of our own, trained on two devices, one day of random clicks after another.

python examples/recommend.py
"""

import numpy as np
import pandas as pd
import torch
from torch import nn

import ds_toolkit


class Recommender(nn.Module):
    def __init__(self, users: int, items: int, width: int = 8) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(users, width), nn.Embedding(items, width)

    def forward(self, features: dict[str, torch.Tensor]) -> torch.Tensor:
        return (self.users(features["user"]) * self.items(features["item"])).mean(dim=1)

    def best_items(self, user: int) -> list[int]:
        return (self.items.weight @ self.users.weight[user]).topk(3).indices.tolist()


def clicks(day: int) -> pd.DataFrame:
    """Even users like even items."""
    user, item = np.random.default_rng(day).integers(20, size=(2, 2048))
    return pd.DataFrame({"user": user, "item": item, "clicked": user % 2 == item % 2})


def accuracy(logits: torch.Tensor, clicked: torch.Tensor) -> torch.Tensor:
    return ((logits > 0) == clicked).float().mean()


torch.manual_seed(0)
recommender = Recommender(users=20, items=20)
options = {"loss": nn.BCEWithLogitsLoss(), "targets": "clicked", "metrics": {"accuracy": accuracy}}
with ds_toolkit.Model(recommender, **options, devices=2, strategy="zero2") as model:
    for day in range(3):
        # Each day goes on with the optimizer's state, and is scored on the next.
        history = model.fit(clicks(day), validation_data=clicks(day + 1), batch_size=128, learning_rate=0.1)
print(f"accuracy {history['val_accuracy'][-1]:.2f}; user 4 likes {recommender.best_items(4)}")
