"""The user's names and marks."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from pcx.errors import PCXError

MARKS = ("valid", "spurious", "mislabelled")
SAMPLE_NOTES = ("sample_marks", "sample_names", "new_labels")


@dataclass
class Notes:
    """By concept, by (label, prototype), by (label, factor), and by a sample's data set index."""

    concept_names: dict[int, str] = field(default_factory=dict)
    prototype_names: dict[tuple[int, int], str] = field(default_factory=dict)
    marks: dict[tuple[int, int], str] = field(default_factory=dict)
    factor_names: dict[tuple[int, int], str] = field(default_factory=dict)
    sample_marks: dict[int, str] = field(default_factory=dict)
    sample_names: dict[int, str] = field(default_factory=dict)
    new_labels: dict[int, str] = field(default_factory=dict)  # as class names

    def __len__(self) -> int:
        return sum(map(len, vars(self).values()))

    def set_prototype(self, key: tuple[int, int], mark: str | None, name: str | None) -> None:
        """None leaves a value as it is, and "" removes it."""
        _require_mark(mark)
        _set(self.marks, key, mark)
        _set(self.prototype_names, key, name)

    def set_samples(
        self, indices: list[int], mark: str | None, name: str | None, label: str | None
    ) -> None:
        """Likewise."""
        _require_mark(mark)
        for index in indices:
            for table, text in zip(SAMPLE_NOTES, (mark, name, label), strict=True):
                _set(getattr(self, table), index, text)

    def take_sample_notes(self, earlier: Notes, indices: dict[int, int]) -> None:
        """`indices` has the present index of each earlier sample that is still there."""
        for table in SAMPLE_NOTES:
            notes = getattr(earlier, table).items()
            setattr(self, table, {indices[key]: text for key, text in notes if key in indices})

    def set_concept(self, concept: int, name: str) -> None:
        _set(self.concept_names, concept, name)

    def set_factor(self, key: tuple[int, int], name: str) -> None:
        _set(self.factor_names, key, name)

    def concept(self, concept: int) -> str:
        name = self.concept_names.get(concept)
        return f"concept {concept}" + (f" ({name})" if name else "")

    def concept_list(self, concepts: list[int]) -> str:
        *first, last = [self.concept(concept).removeprefix("concept ") for concept in concepts]
        return f"concepts {', '.join(first)} and {last}" if first else f"concept {last}"

    def prototype(self, label: int, prototype: int) -> str:
        said = [
            table[label, prototype]
            for table in (self.prototype_names, self.marks)
            if (label, prototype) in table
        ]
        return f"prototype {prototype}" + (f" ({', '.join(said)})" if said else "")

    def of_samples(
        self, labels: np.ndarray, prototypes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The name and the mark of each sample's prototype; "" where there is none."""
        keys = list(zip(labels.tolist(), prototypes.tolist(), strict=True))
        names, marks = (
            [table.get(key, "") for key in keys] for table in (self.prototype_names, self.marks)
        )
        return np.array(names, object), np.array(marks, object)

    def state(self) -> dict[str, Any]:
        return {name: list(table.items()) for name, table in vars(self).items()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        def by_class(name: str) -> dict[tuple[int, int], str]:
            return {(label, number): text for (label, number), text in state.get(name, ())}

        tables: dict[str, Any] = {name: dict(state.get(name, ())) for name in SAMPLE_NOTES}
        tables |= {name: by_class(name) for name in ("prototype_names", "marks", "factor_names")}
        return cls(dict(state["concept_names"]), **tables)


def _require_mark(mark: str | None) -> None:
    if mark and mark not in MARKS:
        raise PCXError(f"A mark is one of {', '.join(MARKS)}, or '' to remove it; not {mark!r}.")


def _set(table: dict[Any, str], key: Any, text: str | None) -> None:
    if text:
        table[key] = str(text)
    elif text is not None:
        table.pop(key, None)
