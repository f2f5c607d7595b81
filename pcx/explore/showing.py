"""`PCX.show` and `PCX.neighbours`: pictures for whatever a run has given."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pcx.audit.findings import Audit, rows_of_finding
from pcx.concepts.explorer import Explorer
from pcx.concepts.factors.wording import main_factors
from pcx.concepts.framing import Frame
from pcx.concepts.inputs import subject_of, training_row
from pcx.data.classes import NO_CLASS
from pcx.data.sources import Indexed
from pcx.errors import DataError
from pcx.explore.classes import title_of
from pcx.explore.space import Space
from pcx.results import Prediction
from pcx.run.wording import caption_of, words_for
from pcx.support.devices import host_array
from pcx.views.sheets import Sheet, Shown

_FINDINGS, _OF_EACH, _CLASSES = 5, 6, 10
_WHAT = (
    "Give data set indices, a finding, an audit, a table of samples or factors, or a Prediction."
)


def show(explorer: Explorer, thing: Any, count: int) -> Sheet:
    if isinstance(thing, Audit):
        return _audit(explorer, thing)
    if isinstance(thing, Prediction):
        return _predictions(explorer, thing, count)
    if isinstance(thing, pd.DataFrame) and "samples" in thing:
        return Sheet([_finding(explorer, x, _OF_EACH) for x in thing.head(count).itertuples()])
    if isinstance(thing, pd.Series | tuple) and hasattr(thing, "sentence"):
        return Sheet([_finding(explorer, thing, count)])
    if isinstance(thing, pd.Series) and ("factor" in thing or "index" in thing):
        thing = pd.DataFrame([thing]).pipe(_with_attrs, thing.attrs)
    if isinstance(thing, pd.DataFrame) and "factor" in thing:
        return _factors(explorer, thing.head(count))
    if isinstance(thing, pd.DataFrame):
        if "index" not in thing or ("is_outlier" in thing and "finding" not in thing):
            raise DataError(f"This table does not list training samples. {_WHAT}")
        return _listed(explorer, _rows_of(explorer, thing["index"], thing.get("target")), count)
    if isinstance(thing, str | Path):
        return _named(explorer, thing, count)
    return _listed(explorer, _rows_of(explorer, thing), count)


def _listed(explorer: Explorer, rows: np.ndarray, count: int) -> Sheet:
    many = words_for(explorer.store).many
    said = f"The first {count} of {len(rows):,} {many}" if len(rows) > count else ""
    return Sheet([(said, _samples(explorer, rows[:count]))])


def _named(explorer: Explorer, name: str | Path, count: int) -> Sheet:
    """A class, a training file, or any other image file."""
    store = explorer.store
    if name in store.classes.names:
        rows = np.flatnonzero(store.targets == store.classes.label(str(name)))
        return _listed(explorer, rows, count)
    if (row := training_row(explorer, name)) is not None:
        return _listed(explorer, _rows_of(explorer, store.indices[row]), count)
    if not Path(name).is_file():
        raise DataError(f"{name} is neither a class nor a file. {_WHAT}")
    picture = explorer.training.picture(explorer.model.one_input(Path(name)))
    return Sheet([("", [Shown(picture, str(name))])])


def _with_attrs(table: pd.DataFrame, attrs: dict[Any, Any]) -> pd.DataFrame:
    table.attrs = attrs
    return table


def _rows_of(explorer: Explorer, samples: Any, targets: Any = None) -> np.ndarray:
    """All rows of each sample, or the one at its place in `targets`."""
    indices = explorer.store.indices
    asked = checked_indices(indices, samples)
    order = np.argsort(indices, kind="stable")
    starts, stops = (indices[order].searchsorted(asked, side) for side in ("left", "right"))
    if targets is not None:
        return order[starts + np.asarray(targets, int)]
    return order[[place for span in map(range, starts, stops, strict=True) for place in span]]


def checked_indices(known: np.ndarray, samples: Any) -> np.ndarray:
    """Data set indices, from a list of them or from a mask over the stored rows."""
    try:
        asked = np.atleast_1d(host_array(list(samples) if isinstance(samples, set) else samples))
    except TypeError, ValueError:
        raise DataError(_WHAT) from None
    if asked.dtype == bool and asked.shape == known.shape:
        return known[asked]
    if asked.ndim != 1 or (asked.size and asked.dtype.kind not in "iu"):
        raise DataError(_WHAT)
    if (unknown := np.setdiff1d(asked, known)).size:
        raise DataError(
            f"No training sample has the index {unknown[0]}. sample_table() lists them."
        )
    return asked.astype(int)


def _samples(explorer: Explorer, rows: np.ndarray, places: Any = ()) -> list[Shown]:
    store, training = explorer.store, explorer.training
    frames = training.frames(rows) if training.has_pictures else [None] * len(rows)
    shown = []
    for place, (row, frame) in enumerate(zip(rows, frames, strict=True)):
        caption = f"{store.indices[row]}: {caption_of(store, row)}"
        caption += "" if store.files is None else f" ({store.files[row].rpartition('/')[2]})"
        lit = frame.cut(places[place]) if frame and place < len(places) else None
        shown.append(Shown(frame.picture if frame else None, caption, lit))
    return shown


def _finding(explorer: Explorer, finding: Any, count: int) -> tuple[str, list[Shown]]:
    search, rows = explorer.fit.search, rows_of_finding(explorer.store, finding)[:count]
    shown = _samples(explorer, rows, search.places_of(finding.samples) if search else ())
    return f"[{finding.kind}] {finding.sentence}", shown


def _audit(explorer: Explorer, audit: Audit) -> Sheet:
    sections = []
    for place, finding in enumerate(audit.findings.head(2 * _FINDINGS).itertuples(), 1):
        text, shown = _finding(explorer, finding, _OF_EACH if place <= _FINDINGS else 0)
        sections.append((f"{place}. {text}", shown))
    return Sheet(sections + [(line, []) for line in audit.closing_lines()])


def _predictions(explorer: Explorer, result: Prediction, count: int) -> Sheet:
    table = result.to_frame().rename(columns={"index": "sample"}).nlargest(count, "p_error")
    data, training, shown = result.origin.data(), explorer.training, []
    source = None if data is None else explorer.model.open(data)
    for row in table.itertuples():
        inputs = None
        if isinstance(source, Indexed):
            inputs = source.load([row.sample]).inputs
        elif hasattr(row, "file"):
            inputs = explorer.model.one_input(row.file)
        picture = None
        if inputs is not None and training.can_draw(inputs):
            frame = Frame.of(training.picture(inputs), result.input_box, result.mask, row.Index)
            picture = frame.unsquashed(source, row.sample).close().picture
        said = f"{row.value:.4g}" if hasattr(row, "value") else row.class_name or NO_CLASS
        caption = f"{row.sample}: {said}, {row.p_error:.0%} risk"
        shown.append(Shown(picture, caption + (", unusual" if row.is_outlier else "")))
    sections = [("The predictions that are most likely to be wrong:", shown)] if shown else []
    if empty := len(result.without_target):
        one = words_for(explorer.store).one
        sections.append((f"In {empty:,} sample(s) the model finds no {one} to judge.", []))
    return Sheet(sections)


def _factors(explorer: Explorer, table: pd.DataFrame) -> Sheet:
    if "label" not in table and "label" not in table.attrs:
        raise DataError(f"This table does not say whose factors they are. {_WHAT}")
    factors, sections = explorer.factors, []
    count = _OF_EACH if explorer.training.has_pictures else 0
    for row in table.itertuples():
        label = int(row.label) if "label" in table else table.attrs["label"]
        name, k = explorer.store.classes.names[label], int(row.factor)
        crops = factors.examples(label, [k], count)[k]
        text = f"{name}, {title_of(factors.names(label)[k])}: {row.share:z.0%} of the evidence"
        text = ", ".join(filter(None, [text, factors.context_note(label, k)]))
        sections.append((text, [Shown(crop, "") for crop in crops]))
    return Sheet(sections)


def classes(explorer: Explorer) -> Sheet:
    """The first classes, by their main factors if those are fitted, or else by typical samples."""
    factors, sections = explorer.factors, []
    for label in factors.listed()[:_CLASSES]:
        members = factors.members(label)
        if label in explorer.fit.factors:
            main = main_factors(
                factors.names(label), factors.of(label).of_class(members)[:-1], _OF_EACH
            )
            crops = factors.examples(label, [name.factor for name in main], 1)
            shown = [Shown(x, text) for name, text in main.items() for x in crops[name.factor]]
        else:
            each = max(1, _OF_EACH // len(members.shares))
            shown = [
                Shown(picture, f"prototype {k}")
                for k in range(min(len(members.shares), _OF_EACH))
                for picture in explorer.training.close_ups(members.typical(k, each))
            ]
        sections.append((members.name, shown))
    return Sheet(sections)


def neighbours(explorer: Explorer, x: Any, count: int) -> pd.DataFrame:
    store = explorer.store
    stored, row = store.rows(explorer.layers), training_row(explorer, x)
    asked = explorer.target(*subject_of(explorer, x)).row if row is None else stored[row]
    rows, cosines = Space(stored).neighbours(
        asked, count, -1 if row is None else store.indices[row]
    )
    table = {
        "index": store.indices[rows],
        **({"target": store.numbers[rows]} if store.fingerprint.get("task") else {}),
        "label": store.classes.in_data_labels(store.targets[rows]),
        "class_name": np.array(store.classes.names, object)[store.targets[rows]],
        "similarity": cosines,
    }
    return pd.DataFrame(table | ({} if store.files is None else {"file": store.files[rows]}))
