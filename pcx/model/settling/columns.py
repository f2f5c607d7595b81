"""Labels with a column for each output, as a multi-label task and a regression have them."""

from collections.abc import Sequence

from pcx.data.classes import Classes
from pcx.data.sources import Source
from pcx.errors import DataError

_SAMPLES = 1_000


def by_headings(
    classes: Classes, headings: Sequence[str] | None, output_names: Sequence[str] | None
) -> Classes:
    """The output for each column, if the user has left that open and the headings name outputs."""
    if classes is None and headings and output_names and set(headings) <= set(output_names):
        return [list(output_names).index(heading) for heading in headings]
    return None


def require_same_headings(known: Sequence[str] | None, given: Sequence[str] | None) -> None:
    if known and given and list(known) != list(given):
        raise DataError(
            f"These labels have the columns {list(given)!s:.200}, but those of the fit had "
            f"{list(known)!s:.200}. Give them the same, in that order."
        )


def require_absent_labels(source: Source) -> None:
    """With -1 for an absent label, no prediction could ever be contradicted."""
    labels = source.some_labels(_SAMPLES)
    if labels is not None and (labels == -1).any() and not (labels == 0).any():
        raise DataError(
            "The labels are 1 and -1, and -1 means unknown. Write 0 for a label that is absent, "
            "or NaN if it really is unknown."
        )
