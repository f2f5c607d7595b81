"""The report: every answer that the front end may ask for, worked out beforehand."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pcx.explore.content import Content, Json
from pcx.support.progress import progress_bar
from pcx.views import pages
from pcx.views.pictures import Tile, heat

CLASSES_IN_ONE_FILE, SAMPLES_IN_ONE_FILE = 30, 20_000
_PICTURES = 2_000  # beyond those of the class pages and the findings
_PICTURES_OF_A_FINDING, _NEIGHBOURS = 300, 8
_SIBLINGS = 30  # other rows of the same sample, which may be nearer than any neighbour


def write_report(path: Path, content: Content) -> Path:
    labels = np.unique(np.r_[content.store.targets, content.store.predictions]).tolist()
    is_small = len(labels) <= CLASSES_IN_ONE_FILE and len(content.store) <= SAMPLES_IN_ONE_FILE
    content.explorer.factors.fit_what_can_be()  # their names belong in the overview
    for label in labels:
        content.classes.has_factors(label)
    return pages.write_report(path, content.overview(), _parts(content, labels), is_small)


def _parts(content: Content, labels: list[int]) -> Iterator[tuple[str, Any]]:
    show, wanted = content.explorer.model.progress, np.zeros(len(content.store), bool)
    heats: dict[int, Tile] = {}
    yield from ((name, content.part(name)) for name in ("columns", "map"))
    for place, rows in enumerate(content.finding_rows):
        wanted[rows[:_PICTURES_OF_A_FINDING]] = True
        yield f"finding/{place + 1}", content.finding(place)
    for label in progress_bar("Writing the classes", show, labels):
        page = content.classes.page(label)
        wanted[page["outliers"] + [row for x in page["prototypes"] for row in x["rows"]]] = True
        wanted[[x["row"] for factor in page["factors"] for x in factor["examples"]]] = True
        heats |= _heats(content, label) if content.has_pictures else {}
        yield f"class/{label}", page
        yield f"card/{label}", content.classes.card(label)
    wanted[np.random.default_rng(0).permutation(len(wanted))[:_PICTURES]] = True
    siblings = min(content.store.numbers.max(), _SIBLINGS)
    neighbours = content.space.all_neighbours(_NEIGHBOURS + int(siblings))
    starts = range(0, len(wanted), pages.BLOCK)
    for block, start in enumerate(progress_bar("Writing the samples", show, starts)):
        some = range(start, min(start + pages.BLOCK, len(wanted)))
        drawn = [row for row in some if wanted[row] and content.has_pictures]
        yield f"tiles/{block}", dict(zip(drawn, content.tiles(drawn), strict=True))
        details = {
            x: _details(content, x, neighbours[x], heats.get(x) if wanted[x] else None)
            for x in some
        }
        yield f"details/{block}", details


def _heats(content: Content, label: int) -> dict[int, Tile]:
    maps = content.classes.kept_maps(label)
    if not (content.is_text or content.store.has("samples/box")):  # these need no samples
        return {row: heat(x) for row, x in maps.items()}
    frames = zip(maps, content.training.frames(list(maps)), strict=True)
    return {row: heat(frame.cut(maps[row]), frame.sample) for row, frame in frames}


def _details(content: Content, row: int, neighbours: np.ndarray, kept: Tile | None) -> Json:
    name, indices = content.store.classes.names[content.store.targets[row]], content.store.indices
    return {
        "neighbours": neighbours[indices[neighbours] != indices[row]][:_NEIGHBOURS].tolist(),
        "findings": content.findings_with(row),
        "maps": [] if kept is None else [{"heat": kept, "caption": f"All evidence for {name}"}],
    }
