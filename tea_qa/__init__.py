"""Extractive question answering for languages without labelled data."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tea_qa.reader import Reader

__all__ = ["Reader"]


def __getattr__(name: str) -> Any:
    # Lazy, so that reading and scoring files never pay for importing torch.
    if name == "Reader":
        from tea_qa.reader import Reader

        return Reader
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
