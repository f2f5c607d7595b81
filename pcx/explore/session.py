"""Answering the front end while Python runs: on a local page, or in a notebook."""

import base64
import io
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from pcx.concepts.explain import explain
from pcx.concepts.framing import Frame
from pcx.concepts.inputs import focus_of_row
from pcx.data.batches import Inputs
from pcx.data.classes import NO_CLASS
from pcx.data.sources import Indexed
from pcx.errors import DataError, PCXError
from pcx.explore.classes import title_of
from pcx.explore.content import Content, Json
from pcx.model.focus import Focus
from pcx.prototypes.matching import NO_PROTOTYPE
from pcx.results import Prediction
from pcx.run.wording import words_for
from pcx.views.pictures import LARGE, Tile, heat, tile

_NEIGHBOURS, _MAPS, _RESULTS = 8, 4, 12
_MOST_AT_ONCE = 1_000  # pictures in one request
_NO_MODEL = "A heatmap needs the model and the samples: PCX.load(path, model, data), or --model."
logger = logging.getLogger(__name__)


class Run(Protocol):
    """What a session does through its `PCX`."""

    false_alarm_rate: float

    def predict(self, data: Any) -> Any: ...
    def search(self, query: Any) -> Any: ...
    def save(self, path: Path) -> None: ...
    def mark_samples(self, samples: Any, mark: Any, name: Any, label: Any) -> Any: ...


class NewSample(NamedTuple):
    source: Indexed
    sample: int
    row: Prediction | None  # None if the model finds nothing
    result: Json


class Session:
    """Each request is a name with plain values. Samples are named by number, never by path."""

    def __init__(self, run: Run, content: Content, path: Path | None) -> None:
        self._run, self.content, self._path = run, content, path
        self._explorer, self._store = content.explorer, content.store
        self._new: list[NewSample] = []
        self._lock = threading.Lock()
        self.selection = np.zeros(0, int)
        self._answers: dict[str, Callable[..., Any]] = {
            "part": content.part,
            "tiles": lambda rows: content.tiles(self._rows(rows[:_MOST_AT_ONCE]).tolist()),
            "sample": self._sample,
            "select": self._select,
            "annotate": self._annotate,
            "search": self._search,
            "add": self._add,
            "review": lambda: sorted(
                (x.result for x in self._new), key=lambda x: -x.get("p_error", -1)
            ),
            "new_tiles": lambda numbers: list(map(self._new_tile, numbers[:_MOST_AT_ONCE])),
            "new_sample": self._new_sample,
        }

    def answer(self, name: str, values: Json) -> Json:
        """A `result`, or an `error` to show."""
        try:
            with self._lock:
                return {"result": self._answers[name](**values)}
        except (PCXError, OSError) as error:
            return {"error": str(error)}
        except Exception as error:  # the page must not wait for ever
            logger.exception("The request %r failed.", name)
            return {"error": f"{type(error).__name__}: {error}"}

    def _rows(self, rows: list[int]) -> np.ndarray:
        if not all(type(row) is int and 0 <= row < len(self._store) for row in rows):
            raise DataError("There is no such sample.")
        return np.array(rows, int)

    def _select(self, rows: list[int]) -> None:
        self.selection = np.unique(self._store.indices[self._rows(rows)])

    def _annotate(
        self, rows: list[int], mark: Any = None, name: Any = None, label: Any = None
    ) -> str:
        self._run.mark_samples(self._store.indices[self._rows(rows)], mark, name, label)
        if self._path is None:
            return "kept in the run. run.save(path) writes that to its file."
        self._run.save(self._path)
        return f"saved in {self._path.name}."

    def _search(self, words: str) -> list[Json]:
        # With the full stop, words that end like an image file are not taken for its path.
        found = self._run.search(f"{words}." if Path(words).suffix else words).head(_RESULTS)
        names = self._explorer.factors.names
        return [
            {
                "label": x.label,
                "factor": x.factor,
                "share": x.share,
                "title": title_of(names(x.label)[x.factor]),
            }
            for x in found.itertuples()
        ]

    def _sample(self, row: int) -> Json:
        content, rows = self.content, self._rows([row])
        stored = self._store.rows(self._explorer.layers)[rows]
        neighbours, _ = content.space.neighbours(stored, _NEIGHBOURS, but=int(stored.index[0]))
        found: Json = {"neighbours": neighbours.tolist(), "findings": content.findings_with(row)}
        frame = content.training.frames(rows)[0].whole() if content.has_pictures else None
        found |= {"tile": _large(frame), "maps": [], "note": _NO_MODEL}
        if not content.can_explain:
            return found
        focus = focus_of_row(self._explorer, row)._replace(label=int(stored.prediction[0]))
        found |= self._explained(content.training.inputs(rows), focus, frame)
        # The second sentence is a verdict, for which a training sample would be its own neighbour.
        del found.get("sentences", [])[1:2]
        return found

    def _explained(self, inputs: Inputs, focus: Focus, frame: Frame | None) -> Json:
        try:
            explanation = explain(self._explorer, inputs, focus, None, self._run.false_alarm_rate)
            label = explanation.label
            sentences = explanation.sentences()
            maps = None if explanation.prototype == NO_PROTOTYPE else explanation.factor_maps
            whole = explanation.heatmaps[None] if maps is None else maps.sum(0)
        except PCXError as error:
            return {"maps": [], "note": str(error)}
        if frame is None:
            return {"sentences": sentences, "maps": [], "note": ""}
        drawn = [_map(frame, whole, f"All evidence for {explanation.class_name}")]
        if maps is not None:
            names, shares = self._explorer.factors.names(label), explanation.factors["share"]
            for k in shares.abs().nlargest(_MAPS).index:
                caption = f"{title_of(names[k])}: {shares[k]:z.0%}"
                drawn.append(_map(frame.close(), maps[k], caption, f"/factor/{label}/{k}"))
        return {"sentences": sentences, "maps": drawn}

    def review(self, data: Any, names: list[str] | None = None) -> list[int]:
        """Predict new samples, and give the numbers of their entries: one for each target."""
        source = self._explorer.model.open(data)
        if not isinstance(source, Indexed):
            raise DataError("Samples to review are read again to be shown, so pass no stream.")
        result, first = self._run.predict(source), len(self._new)
        labels = {name: label for label, name in enumerate(self._store.classes.names)}
        titles = names or source.files

        def add(sample: int, row: Prediction | None, listed: Json) -> None:
            file = str(titles[sample]) if titles else f"sample {sample}"
            listed |= {"number": len(self._new), "file": file}
            self._new.append(NewSample(source, sample, row, listed))

        for row in result.to_frame().rename(columns={"index": "sample"}).itertuples():
            name = row.class_name or (NO_CLASS if NO_CLASS in labels else "")
            value = getattr(row, "value", np.nan)
            listed = {
                "label": labels.get(name, -1),
                "name": name,
                "value": float(value) if np.isfinite(value) else None,
                "target": getattr(row, "target", None),
                "p_error": float(np.nan_to_num(row.p_error, nan=1)),
                "p_value": float(np.nan_to_num(row.p_value)),
                "isOutlier": bool(row.is_outlier),
                "reason": row.reason,
            }
            add(row.sample, result[row.Index], listed)
        for sample in result.without_target.tolist():
            add(sample, None, {"name": f"no {words_for(self._store).one} found"})
        return list(range(first, len(self._new)))

    def _add(self, files: list[Json] | None = None, texts: list[str] | None = None) -> list[int]:
        if texts and self.content.is_text:
            return self.review([str(text) for text in texts], [text[:60] for text in texts])
        if not files:
            raise DataError("Give at least one image, or one line of text.")
        return self.review(list(map(_opened, files)), [str(file["name"]) for file in files])

    def _inputs_of(self, number: int) -> Inputs:
        if type(number) is not int or not 0 <= number < len(self._new):
            raise DataError("There is no such sample. New samples last only while pcx runs.")
        source, index, *_ = self._new[number]
        return source.load([index]).inputs

    def _new_frame(self, number: int) -> Frame | None:
        inputs, training = self._inputs_of(number), self._explorer.training
        if not training.can_draw(inputs):
            return None
        picture, (source, index, row, _) = training.picture(inputs), self._new[number]
        if row is None:
            return Frame(picture)
        return Frame.of(picture, row.input_box, row.mask).unsquashed(source, index)

    def _new_tile(self, number: int) -> Tile | None:
        frame = self._new_frame(number)
        return None if frame is None else tile(frame.close().picture)

    def _new_sample(self, number: int) -> Json:
        inputs, (*_, predicted, result) = self._inputs_of(number), self._new[number]
        frame = self._new_frame(number)
        result = result | {"tile": _large(frame)}
        if predicted is None:
            return result
        focus = Focus(number=result["target"])
        row = self._explorer.target(inputs, focus).row
        neighbours, _ = self.content.space.neighbours(row, _NEIGHBOURS)
        return result | {"neighbours": neighbours.tolist()} | self._explained(inputs, focus, frame)


def _large(frame: Frame | None) -> Tile | None:
    return None if frame is None else tile(frame.picture, LARGE)


def _map(frame: Frame, heatmap: np.ndarray, caption: str, address: str | None = None) -> Json:
    """A heatmap for the page's large picture. A close-up brings its own."""
    layers = heat(frame.cut(heatmap), frame.sample)
    if frame.is_close and frame.box is not None:
        layers |= tile(frame.picture, LARGE)
    return {"heat": layers, "caption": caption, "address": address}


def _opened(file: Json) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(base64.b64decode(file["content"])))
        image.load()
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(
            f"{file['name']} cannot be read as an image, so nothing was added. Leave it out."
        ) from error
    return image
