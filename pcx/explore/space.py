"""The training samples as the model sees them: their neighbours, and a map."""

import numpy as np
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from pcx.audit.features import depths_of, features, in_blocks, main_directions
from pcx.audit.neighbours import nearest
from pcx.data.rows import Rows

_DIRECTIONS = 32
_LANDMARKS, _MOST_LANDMARKS, _ANCHORS = 500, 3000, 4
_IN_FULL_UP_TO = 50_000


class Space:
    """Distances are those of the last features, which do not depend on a sample's label."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._depth = rows, depths_of(rows)[-1]
        self._centre = features(rows[:: max(1, len(rows) // 2000)], self._depth).mean(0)

    def _points(self, rows: Rows) -> np.ndarray:
        return normalize(features(rows, self._depth) - self._centre)

    def neighbours(self, row: Rows, count: int, but: int = -1) -> tuple[np.ndarray, np.ndarray]:
        """The nearest stored rows, other than those of the sample `but`, and their cosines."""
        point = self._points(row)[0]
        cosines = np.concatenate(
            [self._points(self._rows[x]) @ point for x in in_blocks(self._rows)]
        )
        cosines[self._rows.index == but] = -np.inf
        found = np.argsort(-cosines, kind="stable")[:count]
        found = found[np.isfinite(cosines[found])]
        return found, cosines[found]

    def all_neighbours(self, count: int) -> np.ndarray:
        """Those of every row. A very large run is first cut to its main directions."""
        if len(self._rows) < 2:
            return np.zeros((len(self._rows), 0), int)
        if len(self._rows) <= _IN_FULL_UP_TO:
            return nearest(self._points(self._rows), count)[0]
        return nearest(main_directions(self._rows, self._depth, 2 * _DIRECTIONS), count)[0]

    def map(self, classes: int) -> np.ndarray:
        """Coordinates from 0 to 1: t-SNE of some landmarks, and other rows among their nearest."""
        points = main_directions(self._rows, self._depth, _DIRECTIONS)
        wanted = int(np.clip(3 * classes, _LANDMARKS, _MOST_LANDMARKS))
        chosen = np.random.default_rng(0).permutation(len(points))[: 4 * wanted]
        distinct = np.sort(np.unique(points[chosen], axis=0, return_index=True)[1])
        landmarks = points.take(chosen.take(distinct[:wanted]), axis=0)
        if len(landmarks) <= 4 * _ANCHORS or points.shape[1] < 2:
            found = np.pad(points, [(0, 0), (1, 0)])[:, -2:]
        else:
            from sklearn.manifold import TSNE  # slow to import

            perplexity = min(30, len(landmarks) / 4)
            places = TSNE(perplexity=perplexity, max_iter=400, random_state=0).fit_transform(
                landmarks
            )
            distances, anchors = (
                NearestNeighbors(n_neighbors=_ANCHORS).fit(landmarks).kneighbors(points)
            )
            # An anchor in another cluster would leave the row in the void between them.
            apart = np.linalg.norm(places[anchors] - places[anchors[:, :1]], axis=2)
            weights = (distances + 1e-3) ** -4 / (1 + (apart / (0.15 * places.std())) ** 4)
            found = np.einsum("ra,rax->rx", normalize(weights, "l1"), places[anchors])
        return ((found - found.min(0)) / np.ptp(found, axis=0).clip(1e-9)).astype(np.float32)
