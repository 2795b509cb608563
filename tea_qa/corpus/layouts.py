"""Flattens a file's records, however they are nested, to one row for each question."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from tea_qa.corpus.cells import deserialize_if_list, deserialize_if_plural
from tea_qa.corpus.fields import Schema, convert_to_text
from tea_qa.corpus.formats import Source, read_rows
from tea_qa.errors import UserError

# These hold rows even when they are empty. Any other field does if it has a question inside.
CONTAINER_NAMES = ("qas", "paragraphs", "data", "fields")
MAX_CONTAINER_DEPTH = 4
# Each question of a record that has several needs its own value of these.
LABEL_FIELDS = ("answers", "detected_answers")

Columns = dict[Any, Any]
Parsed = TypeVar("Parsed")


class Row(NamedTuple):
    """`location` is such as "line 7". `names` has the column of each field, and `fields` its value."""

    number: int
    location: str
    columns: Columns
    names: dict[str, Any]
    fields: dict[str, Any]


def parse_rows(source: Source, schema: Schema, parse_row: Callable[[Row], Parsed]) -> Iterator[Parsed]:
    """An error, from `parse_row` too, gets the file's name and the row's location."""
    number, previous_names = 0, None
    for record_location, record in read_rows(source, schema):
        location = record_location
        # A JSON document is one record, whose line number locates nothing.
        prefix = "" if record_location == "line 1" else f"{record_location}, "
        try:
            for columns in _flatten(record, {}, schema):
                number += 1
                location = record_location if columns is record else f"{prefix}question {number}"
                names = schema.match_names(tuple(columns))
                if names is not previous_names:
                    _validate_and_record_columns(columns, names, schema)
                    previous_names = names
                fields = {field: columns[name] for field, name in names.items()}
                yield parse_row(Row(number, location, columns, names, fields))
                location = f"{prefix}question {number + 1}"
        except (UserError, RecursionError) as error:
            cause = error if isinstance(error, UserError) else "it is nested too deeply."
            raise UserError(f"{source.name}, {location}: {cause}") from None
    if number:
        # Not every caller reads the answers.
        schema.validate_mapping(source.name, schema.aliases.keys() - {"answers"})


def _validate_and_record_columns(columns: Columns, names: dict[str, Any], schema: Schema) -> None:
    if not names.keys() >= set(schema.required):
        raise schema.create_header_error(list(columns))
    schema.columns |= dict.fromkeys(name for name in columns if name not in schema.columns)
    schema.columns |= {name: field for field, name in names.items()}


def _flatten(value: Any, inherited: Columns, schema: Schema) -> Iterator[Columns]:
    """A row inherits the columns of the objects around it. One object may stand for a list of one."""
    if isinstance(value, list):
        for item in value:
            yield from _flatten(item, inherited, schema)
    elif isinstance(value, str) and "question" not in schema.required:
        yield inherited | {"context": value}
    elif not isinstance(value, dict):
        raise UserError(f"expected JSON objects, but found {str(value)[:60]}.")
    elif (rows := _convert_data_frame(value, schema)) is not None:
        yield from _flatten(rows, inherited, schema)
    elif (container := _find_container(value, schema)) is not None:
        columns = inherited | value
        for children, shared in _distribute_columns(columns, container, schema):
            yield from _flatten(children, shared, schema)
    elif value and list(value) != ["header"]:  # MRQA's first line.
        yield _add_nested_columns(inherited | value if inherited else value, schema)


def _convert_data_frame(record: Columns, schema: Schema) -> list[Columns] | None:
    """The rows of `DataFrame.to_json`: split, by columns, or keyed by id. None for any other record."""
    match record:
        case {"columns": list(names), "data": list(rows)} if all(
            isinstance(row, list) and len(row) == len(names) for row in rows
        ):
            return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    if len(record) < 2 or not all(isinstance(value, dict) for value in record.values()):
        return None
    if schema.is_header(record):
        keys = next(iter(record.values())).keys()
        if all(column.keys() == keys for column in record.values()) and all(map(str.isdigit, keys)):
            return [{name: column[key] for name, column in record.items()} for key in keys]
    elif all(isinstance(schema.get_fields(row).get(schema.required[0]), str) for row in record.values()):
        return [
            row if "id" in schema.match_names(tuple(row)) else {"id": key} | row
            for key, row in record.items()
        ]
    return None


def _find_container(record: Columns, schema: Schema) -> Any:
    """The name of the column that holds several questions or rows, or None where `record` is a row."""
    name = schema.match_names(tuple(record)).get(schema.required[0])
    if name is not None:
        value = record[name]
        is_container = isinstance(deserialize_if_plural(name, value), list) or _contains_row(value, schema, 1)
        return name if is_container and "question" in schema.required else None
    for name in CONTAINER_NAMES:
        if isinstance(record.get(name), list | dict):
            return name
    names = [name for name, value in record.items() if _contains_row(value, schema, MAX_CONTAINER_DEPTH)]
    if len(names) > 1:
        raise UserError(f"{names[0]!r} and {names[1]!r} both contain rows. Save each as a separate file.")
    return names[0] if names else None


def _contains_row(value: Any, schema: Schema, depth: int) -> bool:
    """Only a list's first item is examined."""
    item = value[0] if isinstance(value, list) and value else value
    if not isinstance(item, dict) or not depth:
        return False
    return schema.required[0] in schema.match_names(tuple(item)) or any(
        _contains_row(inner, schema, depth - 1) for inner in item.values()
    )


def _distribute_columns(columns: Columns, container: Any, schema: Schema) -> Iterator[tuple[Any, Columns]]:
    """Each child of `container`, with the columns that it inherits: its own item of any parallel list."""
    children = columns.pop(container)
    names = schema.match_names(tuple(columns))
    if isinstance(children, str):
        children = deserialize_if_plural(container, children)
        columns |= {name: deserialize_if_list(columns[name]) for f, name in names.items() if f != "context"}
    if not isinstance(children, list):
        yield children, columns
        return
    parallel = {
        name: value
        for name, value in columns.items()
        if name != "contexts" and _has_length(value, len(children))
    }
    for name in (names[field] for field in LABEL_FIELDS if field in names):
        if len(children) > 1 and name not in parallel and isinstance(columns[name], list | dict):
            raise UserError(f"there are {len(children)} questions, but {name!r} has no item for each.")
    id_name = names.get("id")
    record_id = None if id_name in parallel else columns.pop(id_name, None)
    is_question_list = "question" in schema.match_names((container,))
    for index, child in enumerate(children):
        shared = columns | {name: _get_item(value, index) for name, value in parallel.items()}
        if is_question_list and not isinstance(child, dict):
            child = {"question": child}
            if text := convert_to_text(record_id, "id"):
                shared[id_name] = text if len(children) == 1 else f"{text}-{index + 1}"
        elif is_question_list and "text" in child and not _contains_row(child, schema, 1):
            child = {"question" if name == "text" else name: value for name, value in child.items()}
        yield child, shared


def _has_length(value: Any, length: int) -> bool:
    """A list of that length, or an object of such lists."""
    if isinstance(value, dict):
        return bool(value) and all(isinstance(item, list) and len(item) == length for item in value.values())
    return isinstance(value, list) and len(value) == length


def _get_item(value: Any, index: int) -> Any:
    return {key: items[index] for key, items in value.items()} if isinstance(value, dict) else value[index]


def _add_nested_columns(columns: Columns, schema: Schema) -> Columns:
    """An object that is not itself a field gives columns such as `metadata.topic`."""
    if dict not in map(type, columns.values()):
        return columns
    names = schema.match_names(tuple(columns))
    kept_names = {"contexts", *(names[field] for field in (*LABEL_FIELDS, "answer_start") if field in names)}
    flat: Columns = {}
    for name, value in columns.items():
        if isinstance(value, dict) and name not in kept_names:
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flat[name] = value
    return columns if flat.keys() == columns.keys() else flat
