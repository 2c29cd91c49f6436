"""The shape of each file of a source."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from ds_toolkit.data.examples import Example, RowSchema
from ds_toolkit.data.fields import BadRowError, Fields, plain_name
from ds_toolkit.data.records import Source, columns_of
from ds_toolkit.data.survey import filled_files, survey_of
from ds_toolkit.errors import UserError


def runs_of_one_shape(
    source: Source, recognise: Callable[[Fields, str], RowSchema]
) -> list[tuple[Source, RowSchema, Fields]]:
    """Join neighbouring files of one shape, so that thousands of documents make one table.

    Each run comes with its shape, and with the columns of all its files.
    """
    # Files that look alike are recognised once, and so get any notice once.
    shapes: dict[tuple[tuple[str, str], ...], RowSchema] = {}
    found = []
    for file in filled_files(source):
        survey = survey_of(file)
        look = tuple(sorted(survey.kinds.items()))
        try:
            shapes[look] = shapes.get(look) or recognise(dict(survey.fields), file.name)
        except BadRowError as problem:
            raise UserError(f"In a row of {file.name}, {problem}.") from None
        shape = shapes[look]
        found.append((file, shape.in_folder(file.folder.absolute()) if shape.in_folder else shape, survey.fields))
    runs = [list(run) for _, run in groupby(found, lambda entry: _way_of_reading(entry[1]))]
    name = source.name if len(runs) == 1 else None
    return [
        (
            Source.joined([file for file, _, _ in run], name),
            _naming_other_layouts(run[0][1]),
            dict.fromkeys(column for _, _, columns in run for column in columns),
        )
        for run in runs
    ]


def _way_of_reading(shape: RowSchema) -> object:
    """Shapes that agree in this read any record alike. One that takes stored names reads whatever columns it finds."""
    return shape.description, shape.folder, () if shape.takes_stored_names else shape.columns


def _naming_other_layouts(shape: RowSchema) -> RowSchema:
    """The shape that tells a row of another layout from a row with a gap."""

    def build(fields: Fields) -> Example:
        try:
            return shape.build(fields)
        except BadRowError:
            filled = {plain_name(str(name)): value for name, value in fields.items() if value is not None}
            if not filled.keys() - {"system", "id", "idx"} or (filled.keys() - {"system"}) & set(shape.columns):
                raise
            raise BadRowError(
                f"{columns_of('it', filled)}, and the file is read as {shape.description}. Give the rows of each "
                "layout a file of their own"
            ) from None

    return replace(shape, build=build)
