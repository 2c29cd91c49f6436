"""Recognises the schema of each file of a source, and groups the files by schema."""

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
    """Join consecutive files that have the same schema, so that thousands of documents make one table.

    For each group, return the joined source, its schema, and the columns of all its files.
    """
    # Files with the same columns and kinds of value are recognised only once, so that a notice is not repeated.
    schemas: dict[tuple[tuple[str, str], ...], RowSchema] = {}
    found = []
    for file in filled_files(source):
        survey = survey_of(file)
        column_kinds = tuple(sorted(survey.kinds.items()))
        try:
            schemas[column_kinds] = schemas.get(column_kinds) or recognise(dict(survey.fields), file.name)
        except BadRowError as problem:
            raise UserError(f"In a row of {file.name}, {problem}.") from None
        schema = schemas[column_kinds]
        found.append((file, schema.in_folder(file.folder.absolute()) if schema.in_folder else schema, survey.fields))
    groups = [list(group) for _, group in groupby(found, lambda entry: _grouping_key(entry[1]))]
    name = source.name if len(groups) == 1 else None
    return [
        (
            Source.joined([file for file, _, _ in group], name),
            _with_layout_check(group[0][1]),
            dict.fromkeys(column for _, _, columns in group for column in columns),
        )
        for group in groups
    ]


def _grouping_key(schema: RowSchema) -> object:
    """Return a key that is equal for two schemas if they read every record in the same way.

    A schema with `takes_stored_names` reads whichever columns a record has, so its columns are not part of the key.
    """
    return schema.description, schema.folder, () if schema.takes_stored_names else schema.columns


def _with_layout_check(schema: RowSchema) -> RowSchema:
    """Wrap a schema so that a row with entirely different columns gets an error that says so.

    Without the wrapper, such a row would be reported as having a missing value.
    """

    def build(fields: Fields) -> Example:
        try:
            return schema.build(fields)
        except BadRowError:
            filled = {plain_name(str(name)): value for name, value in fields.items() if value is not None}
            if not filled.keys() - {"system", "id", "idx"} or (filled.keys() - {"system"}) & set(schema.columns):
                raise
            raise BadRowError(
                f"{columns_of('it', filled)}, and the file is read as {schema.description}. Give the rows of each "
                "layout a file of their own"
            ) from None

    return replace(schema, build=build)
