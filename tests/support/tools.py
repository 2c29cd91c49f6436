"""Tools, an environment and their rewards for episodes. It is light to import, as each episode's process does so."""

import random

FILE = __file__


def up(n: int) -> int:
    """Count up.

    Args:
        n: A digit.
    """
    return n + 1


class Counter:
    """Its state, its random start and its reward all show in an episode."""

    def reset(self, Divisor, **_):  # noqa: N803 (a column keeps its case)
        self.total, self.divisor = random.randrange(10), Divisor
        return str(self.total)

    def up(self, n: int) -> int:
        """Add to the total.

        Args:
            n: A digit.
        """
        self.total = (self.total + n) % 10
        return self.total

    def get_reward(self):
        return self.total % self.divisor


def turns(completions, **_):
    return [*map(len, completions)]


def total(environments, **_):
    return [environment.total / 10 for environment in environments]
