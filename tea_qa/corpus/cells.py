"""Recovers what a table's cell loses: lists and objects, integers, and the spelling of numbers."""

import ast
import json
import re
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tea_qa.corpus.fields import convert_to_text, normalize_name
from tea_qa.corpus.spans import NUMBER
from tea_qa.errors import UserError

SERIALIZED_VALUE = re.compile(
    r"""\s*(
        [\[\s]*\{\s*['"]\w+['"]\s*:                             # An object, or a list of objects.
        | \[\s*(['"].*)?\]\s*$                                  # A list of strings, or an empty one.
        | \[\s*(\[|\(|array\()\s*[\d'"{\[\]].*\]\s*$            # A list of lists.
        | [\[(]\s*\d+[,\s]+\d+\s*(,\s*['"].*)?[\])]\s*$         # A start and an end.
    )""",
    re.DOTALL | re.VERBOSE,
)
# The end of a list item, and the white space up to the next item where no comma separates them.
LIST_ITEM = re.compile(
    r"""('(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|[\d.]+|[}\])]|None)(\s+(?=['"\d{\[-]|array|None))?""", re.S
)
GROUPED_INTEGER = re.compile(r"\d{1,3}(?:[.,'\s]\d{3}){1,3}")


class _ArrayUnwrapper(ast.NodeTransformer):
    """`Dataset.to_csv` and pandas write a nested list as `array([...], dtype=object)`."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return self.visit(node.args[0]) if node.args else node


def deserialize_cell(cell: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    # NumPy writes ['a' 'b'] without commas, which Python would read as ['ab'].
    literal = LIST_ITEM.sub(lambda match: match[1] + ("," if match[2] else ""), cell.strip())
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(_ArrayUnwrapper().visit(ast.parse(literal, mode="eval")))
    raise UserError(f"{cell[:60]!r} starts like a list, but is neither JSON nor Python.")


def deserialize_if_list(value: Any) -> Any:
    """For a field whose plain values never start with a bracket."""
    is_serialized = isinstance(value, str) and (value.lstrip()[:1] == "[" or SERIALIZED_VALUE.match(value))
    return deserialize_cell(value) if is_serialized else value


def deserialize_if_plural(name: object, value: Any) -> Any:
    """A question or a passage may look like a list, unless its column is named as `questions` or the like."""
    is_serialized = isinstance(value, str) and SERIALIZED_VALUE.match(value)
    return deserialize_cell(value) if is_serialized and normalize_name(name).endswith("s") else value


def parse_offset(value: object, field: str = "answer_start") -> int | None:
    """None where there is no offset, which is often written as -1."""
    if type(value) is int:
        return value if value >= 0 else None
    text = "" if value is None else convert_to_text(value, field).strip()
    if not text or normalize_name(text) in ("", "na", "nan", "none", "null"):
        return None
    if GROUPED_INTEGER.fullmatch(text):
        return int(re.sub(r"\D", "", text))
    with suppress(ValueError):
        if (number := float(text.replace(",", "."))).is_integer():
            return parse_offset(int(number))
    raise UserError(f"{field} must be an integer, got {text[:60]!r}.")


def parse_answer_text(answer: object, context: str) -> str:
    """A spreadsheet turns 007, 1.50 and 5 May into values. The passage still has a number's spelling."""
    if answer is None or isinstance(answer, (str, list, dict)) or answer != answer:
        return convert_to_text(answer, "answer")
    text = str(answer).removesuffix(".0")
    if isinstance(answer, int | float) and not isinstance(answer, bool):
        spellings = find_number_spellings(context).get(answer, set())
        if len(spellings) == 1:
            return next(iter(spellings))
    if re.fullmatch(r"-?\d+|True|False", text) or re.search(rf"{re.escape(text)}(?!\d)", context):
        return text
    raise UserError(
        f"the answer is stored as the value {text}, and the passage does not show how it was typed. "
        "Format the column as text and type the answer again."
    )


@lru_cache(maxsize=1)  # The questions on a passage are consecutive.
def find_number_spellings(context: str) -> dict[float, set[str]]:
    spellings = defaultdict(set)
    for number in set(NUMBER.findall(context)):
        for thousands, decimal in ((",", "."), (".", ",")):
            if re.fullmatch(rf"\d+(?:[{thousands}]\d{{3}})*(?:[{decimal}]\d+)?", number):
                spellings[float(number.replace(thousands, "").replace(decimal, "."))].add(number)
    return spellings
