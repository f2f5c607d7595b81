"""Tables and results that a notebook shows with the pictures of their run."""

import html
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Self

import pandas as pd

from pcx.errors import PCXError

_SHOWN = 8


class Illustrator:
    """A run's `show`, for its results. A copy or a pickle of a result takes no run along."""

    def __init__(self, run: Any = None, keeps_it_alive: bool = True) -> None:
        is_weak = run is not None and not keeps_it_alive
        self._run: Callable[[], Any] = weakref.ref(run) if is_weak else lambda: run

    def __call__(self, thing: Any) -> str:
        """Pictures as HTML, or nothing if they cannot be had."""
        run = self._run()
        try:
            sheet = None if run is None else run.show(thing, count=_SHOWN)
        except PCXError:
            return ""
        sections = () if sheet is None else sheet.sections
        has_pictures = any(x.picture is not None for _, shown in sections for x in shown)
        return sheet._repr_html_() if sheet is not None and has_pictures else ""

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Illustrator, ()


class Row(pd.Series):
    """A row of a `Table`, which shows its pictures. A column shows as any Series does."""

    _metadata: ClassVar[list[str]] = ["_name", "illustrator"]
    illustrator = Illustrator()

    def _repr_html_(self) -> str | None:
        is_row = self.index.dtype.kind not in "iu" and len(
            {"samples", "factor", "index"} & {*self.index}
        )
        return (is_row and self.illustrator(self)) or None


class Table(pd.DataFrame):
    """A DataFrame that shows any `sentence` of its `attrs`, and pictures of its first rows."""

    _metadata: ClassVar[list[str]] = ["illustrator"]
    illustrator = Illustrator()
    _constructor_sliced = Row

    @property
    def _constructor(self) -> type:
        return type(self)

    def illustrated_by(self, run: Any) -> Self:
        self.illustrator = Illustrator(run)
        return self

    def _repr_html_(self) -> str:
        return f"{super()._repr_html_()}{self.illustrator(self)}"


class ReadableTable(Table):
    """One that is short enough to be shown with all its text."""

    def __repr__(self) -> str:
        table = self.round(3).to_string(index=False)
        return "\n".join(filter(None, [self.attrs.get("sentence"), table]))

    def _repr_html_(self) -> str:
        sentence = html.escape(self.attrs.get("sentence", ""))
        return f"<p>{sentence}</p>{self.round(3).to_html(index=False)}{self.illustrator(self)}"
