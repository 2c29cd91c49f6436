"""Print how near a model's checks come to their limit: python -m tests.checks.margins MODEL [ORDER ...]."""

import argparse
from contextlib import contextmanager
from unittest.mock import patch

from ds_toolkit.checks import comparison
from tests.checks.orders import ORDERS, OtherOrder
from tests.checks.running import check, loaded


@contextmanager
def noted_ratios():
    """For each comparison with the noise in the block: the difference over the noise, and that over the outputs."""
    ratios, noise_ratio = [], comparison.noise_ratio

    def noting(found_runs, expected_runs, quantile):
        ratio = noise_ratio(found_runs, expected_runs, quantile)
        ratios.append((ratio, 1 / noise_ratio([0 * found_runs[0]], expected_runs, quantile)))
        return ratio

    with patch.object(comparison, "noise_ratio", noting):
        yield ratios


def measure(name, order, precision="bf16"):
    (task, model), products, passes = loaded(name, precision), OtherOrder(order), []
    model.module.register_forward_pre_hook(lambda *_: passes.append(None))
    with noted_ratios() as ratios:
        off = check(task, model, None if order == "stock" else products, lengths=(60, 120))
    return {
        "difference over noise": [round(ratio, 2) for ratio, _ in ratios],
        "noise over outputs": [round(share, 4) for _, share in ratios],
        "fast paths off": off,
        "isolation length": model.paths.isolation_length,
        "changed products": products.changed,
        "passes": len(passes),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("orders", nargs="*", default=["stock", *ORDERS])
    parser.add_argument("--precision", choices=("fp32", "bf16", "fp16"), default="bf16")
    given = parser.parse_args()
    for order in given.orders:
        print(given.model, given.precision, order, measure(given.model, order, given.precision), flush=True)
