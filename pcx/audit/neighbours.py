"""Nearest neighbours, in a time that grows with the number of points and not with its square."""

import numpy as np

_BLOCK, _AT_ONCE = 4096, 1024


def nearest(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions of each point's `count` nearest other points, and their distances.

    They are exact up to 4,096 points. More are cut into blocks twice, in different places.
    """
    points = (points - points.mean(0)).astype(np.float32)
    count, rng = min(count, len(points) - 1), np.random.default_rng(0)
    tries = 1 if len(points) <= _BLOCK else 2
    found = np.empty((len(points), tries, count), np.int64)
    distances = np.empty(found.shape, np.float32)
    for attempt in range(tries):
        for block in _blocks(points, rng):
            places, distances[block, attempt] = _exact(points[block], count)
            found[block, attempt] = block[places]
    if tries > 1:
        distances[:, 1][(found[:, 1, :, None] == found[:, 0, None]).any(2)] = np.inf
    both, lengths = found.reshape(len(points), -1), distances.reshape(len(points), -1)
    order = np.argsort(lengths, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(both, order, 1), np.take_along_axis(lengths, order, 1)


def _blocks(points: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    waiting, blocks = [np.arange(len(points))], []
    while waiting:
        block = waiting.pop()
        if len(block) <= _BLOCK:
            blocks.append(block)
        else:  # across the line between two of its points, which is likely to be a wide direction
            first, second = points[rng.choice(block, 2, replace=False)]
            waiting += np.array_split(block[np.argsort(points[block] @ (first - second))], 2)
    return blocks


def _exact(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    halves, places, distances = np.square(points).sum(1) / 2, [], []
    for start in range(0, len(points), _AT_ONCE):
        some = points[start : start + _AT_ONCE]
        farness = halves - some @ points.T
        np.fill_diagonal(farness[:, start:], np.inf)
        places.append(np.argpartition(farness, count - 1, axis=1)[:, :count])
        # Measured again, since the expanded square loses the smallest distances to rounding.
        distances.append(np.linalg.norm(points[places[-1]] - some[:, None], axis=2))
    return np.concatenate(places), np.concatenate(distances)
