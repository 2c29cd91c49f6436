"""What a GRPO run sampled: all of it in completions.jsonl, and a few in the terminal."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState

from ds_toolkit.checkpoints.output_folder import COMPLETIONS
from ds_toolkit.checkpoints.store import writing
from ds_toolkit.report.screen import Screen
from ds_toolkit.train.step.grpo import RolloutSource
from ds_toolkit.train.step.rollouts import advantages_of, rewards_of
from ds_toolkit.utils.text import json_line

_SHOWN_CHARACTERS = 240


@dataclass(eq=False)
class CompletionsReport(TrainerCallback):
    """Writes each step's completions, and shows the best and the worst of one group with each log line."""

    source: RolloutSource
    screen: Screen
    folder: Path | None

    def on_train_begin(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        self._unshown: list[list[dict[str, Any]]] = []
        if self.folder and (self.folder / COMPLETIONS).exists():
            _cut_after(self.folder / COMPLETIONS, state.global_step)

    def on_step_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        if self.source.groups is None:
            return
        self._unshown = self._lines(state.global_step)
        if self.folder:
            with (
                writing("the completions", self.folder),
                (self.folder / COMPLETIONS).open("a", encoding="utf-8") as file,
            ):
                for group in self._unshown:
                    file.writelines(map(json_line, group))

    def _lines(self, step: int) -> list[list[dict[str, Any]]]:
        groups, sampling = self.source.groups or [], self.source.sampling
        rewards, advantages = rewards_of(groups, sampling).tolist(), advantages_of(groups, sampling).tolist()
        return [
            [
                {
                    "step": step,
                    "row": group.judged.place,
                    "index": at,
                    "prompt": group.judged.record["prompt"],
                    "completion": group.judged.texts[at],
                    "reward": _known(rewards[number][at]),
                    "advantage": advantages[number][at],
                    "rewards": dict(zip(sampling.rewards.names, map(_known, group.verdict.rewards[at]), strict=True)),
                    "is_truncated": completion.is_truncated,
                    "completion_ids": completion.tokens,
                    "extra": {name: values[at] for name, values in group.verdict.columns.items() if at < len(values)},
                }
                for at, completion in enumerate(group.completions)
            ]
            for number, group in enumerate(groups)
        ]

    def on_log(self, *_: Any, **details: Any) -> None:
        count = self.source.model.job.settings.value("num_completions_to_print")
        if "loss" not in details["logs"] or not (self._unshown and count):
            return
        group = max(self._unshown, key=lambda lines: max(line["advantage"] for line in lines))
        ranked, self._unshown = sorted(group, key=lambda line: -line["advantage"]), []
        prompt = group[0]["prompt"]
        self.screen.facts(
            {"  prompt": _one_line(prompt[-1]["content"] if isinstance(prompt[-1], dict) else prompt, -1)}
        )
        for line in [*ranked[: count - 1], ranked[-1]] if 1 < count < len(ranked) else ranked[:count]:
            label = "none" if line["reward"] is None else f"{line['reward']:.3g}"
            self.screen.facts({f"  {label}": _one_line(line["completion"], 1)})


def _known(value: float) -> float | None:
    return None if math.isnan(value) else value


def _one_line(text: Any, side: int) -> str:
    """The start of a text, or with a `side` of -1 its end."""
    line = str(text).replace("\n", "\\n")
    return line if len(line) <= _SHOWN_CHARACTERS else (line[::side][:_SHOWN_CHARACTERS] + "...")[::side]


def _cut_after(path: Path, step: int) -> None:
    """Drop the lines of later steps, which will be sampled again, and one that a kill has torn."""
    with path.open("r+b") as file:
        end = 0
        for line in file:
            number = line.removeprefix(b'{"step": ').partition(b",")[0]
            if not (line.endswith(b"\n") and number.isdigit() and int(number) <= step):
                break
            end += len(line)
        file.truncate(end)
