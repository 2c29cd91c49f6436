"""Format the results for a terminal, as Markdown, and as one HTML page. Names that the user chose are escaped."""

import re
from pathlib import Path

import jinja2

from ds_toolkit.bench import charts
from ds_toolkit.bench.results import Results
from ds_toolkit.bench.tables import preamble, sections
from ds_toolkit.utils.text import aligned, one_line


def terminal(results: Results) -> str:
    lines = preamble(results)
    for section in sections(results):
        lines += ["", one_line(f"{section.title}: {section.description}")]
        for table in section.tables:
            lines += ["", *aligned([table.header, *table.rows])]
        lines += ["", *map(one_line, (*section.failures, section.recommendation))]
    return "\n".join(lines)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", one_line(text))


def markdown(results: Results) -> str:
    lines = ["# Benchmark", "", *(f"- {_escaped(line)}" for line in preamble(results))]
    for section in sections(results):
        lines += ["", f"## {_escaped(section.title)}", "", _escaped(section.description)]
        for table in section.tables:
            header, *rows = (f"| {' | '.join(map(_escaped, row))} |" for row in (table.header, *table.rows))
            lines += ["", header, "|---|" + "--:|" * (len(table.header) - 1), *rows]
        if section.failures:
            lines += ["", *(f"- {_escaped(failure)}" for failure in section.failures)]
        lines += ["", _escaped(section.recommendation)]
    return "\n".join(lines) + "\n"


def page(results: Results) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return template.render(
        preamble=preamble(results), sections=[(section, charts.draw(section.cells)) for section in sections(results)]
    )
