"""Report the completions that a run samples: all of them in completions.jsonl, and a few in the terminal."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState

from ds_toolkit.checkpoints.output_folder import COMPLETIONS
from ds_toolkit.checkpoints.store import writing
from ds_toolkit.report.screen import Screen
from ds_toolkit.train.step.on_policy import OnPolicySource
from ds_toolkit.utils.text import json_line

_SHOWN_CHARACTERS = 240


@dataclass(eq=False)
class CompletionsReport(TrainerCallback):
    """A Trainer callback that appends each step's sampled completions to completions.jsonl.

    Whenever the loss is logged, the callback also prints one prompt with its best and worst completions.
    """

    source: OnPolicySource
    screen: Screen
    folder: Path | None

    def on_train_begin(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        self._last_groups: list[list[dict[str, Any]]] = []
        if self.folder and (self.folder / COMPLETIONS).exists():
            # A failed write may have left some of the last step's lines. Remove them, to write the step whole.
            last_whole_step = state.global_step - 1 if self.source.unwritten_completions else state.global_step
            _truncate_after(self.folder / COMPLETIONS, last_whole_step)
        self._write()

    def on_step_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        if not self.source.lines:
            return
        self._last_groups = self.source.lines
        self.source.unwritten_completions = "".join(json_line(line) for group in self._last_groups for line in group)
        self._write()

    def _write(self) -> None:
        if self.folder and self.source.unwritten_completions:
            with (
                writing("the completions", self.folder),
                (self.folder / COMPLETIONS).open("a", encoding="utf-8") as file,
            ):
                file.write(self.source.unwritten_completions)
        self.source.unwritten_completions = ""

    def on_log(self, *_: Any, **details: Any) -> None:
        count = self.source.model.job.settings.value("num_completions_to_print")
        if "loss" not in details["logs"] or not (self._last_groups and count):
            return
        group = max(self._last_groups, key=lambda lines: max(line.get("advantage", 0) for line in lines))
        ranked, self._last_groups = sorted(group, key=lambda line: -line.get("advantage", 0)), []
        prompt = group[0]["prompt"]
        self.screen.facts(
            {"  prompt": _one_line(prompt[-1]["content"] if isinstance(prompt[-1], dict) else prompt, keeps_end=True)}
        )
        for line in [*ranked[: count - 1], ranked[-1]] if 1 < count < len(ranked) else ranked[:count]:
            self.screen.facts({f"  {_label(line)}": _one_line(_completion(line))})


def _label(line: dict[str, Any]) -> str:
    if "reward" not in line:
        return "sample"
    return "none" if line["reward"] is None else f"{line['reward']:.3g}"


def _completion(line: dict[str, Any]) -> str:
    """Return an episode's last turn, after a short form of each tool call and each result."""
    steps = [
        f"[{call['function']['name']} {json.dumps(call['function']['arguments'], ensure_ascii=False)}]"
        if call
        else f"[{message['content']}]"
        for message in line.get("messages", ())
        for call in ([None] if message["role"] == "tool" else message.get("tool_calls", ()))
    ]
    return " ".join([*steps, line["completion"]])


def _one_line(text: Any, keeps_end: bool = False) -> str:
    """Shorten a text to one line. The start of the text is kept, or the end if `keeps_end` is true."""
    line = str(text).replace("\n", "\\n")
    if len(line) <= _SHOWN_CHARACTERS:
        return line
    return f"...{line[-_SHOWN_CHARACTERS:]}" if keeps_end else f"{line[:_SHOWN_CHARACTERS]}..."


def _truncate_after(path: Path, step: int) -> None:
    """Cut completions.jsonl after the lines of step `step`, because a resumed run samples the later steps again.

    A line that was left unfinished when the run was killed is cut too.
    """
    with path.open("r+b") as file:
        end = 0
        for line in file:
            number = line.removeprefix(b'{"step": ').partition(b",")[0]
            if not (line.endswith(b"\n") and number.isdigit() and int(number) <= step):
                break
            end += len(line)
        file.truncate(end)
