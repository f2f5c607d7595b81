"""`run.strategies`: comparing prototypes, classes and data sets."""

from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.cluster import KMeans
from sklearn.metrics.pairwise import cosine_similarity

from pcx.concepts.explorer import Explorer
from pcx.concepts.inputs import focus_of_row
from pcx.concepts.spray import MAX_SAMPLES, Spray, spray
from pcx.errors import DataError
from pcx.prototypes.matching import compress
from pcx.prototypes.selection import count_distinct
from pcx.support.progress import progress_bar

Label = int | str
_HEATMAP_SIDE = 20


class Hierarchy(NamedTuple):
    """A class as its number of prototypes grows."""

    groups: pd.DataFrame  # each sample's prototype; a column for each number of prototypes
    flows: pd.DataFrame  # `samples` that go from `source` among `level` to `target` among one more


class Strategies:
    """What `run.strategies` offers: comparisons of prototypes, classes and data sets."""

    def __init__(self, explorer: Explorer, false_alarm_rate: float = 0.05) -> None:
        self._explorer, self._rate = explorer, false_alarm_rate
        self._fit, self._store = explorer.fit, explorer.store

    def compare(self, first: tuple[Label, int], second: tuple[Label, int]) -> pd.DataFrame:
        """Find the concepts that set two prototypes apart.

        Parameters
        ----------
        first, second : tuple
            Each a class and one of its prototypes.

        Returns
        -------
        DataFrame
            A row for each concept, the largest `difference` first, with its share in the `first`
            and in the `second`.
        """
        shares = []
        for label, prototype in (first, second):
            members = self._explorer.members(label)
            shares.append(members.means[members.require_prototype(prototype)])
        table = pd.DataFrame(
            {"first": shares[0], "second": shares[1], "difference": shares[0] - shares[1]}
        )
        return table.rename_axis("concept").sort_values("difference", key=abs, ascending=False)

    def class_similarity(self) -> pd.DataFrame:
        """Compare the classes' mean concept vectors.

        Returns
        -------
        DataFrame of shape (classes, classes)
            Their cosines.
        """
        classes = map(self._explorer.members, self._fit.prototypes.mixtures_)
        names, means = zip(*((c.name, c.vectors.mean(0)) for c in classes), strict=True)
        return pd.DataFrame(cosine_similarity(means), names, names)

    def prototype_similarity(self, labels: list[Label] | None = None) -> pd.DataFrame:
        """Compare prototypes with one another.

        Parameters
        ----------
        labels : list, optional
            Their classes. By default all.

        Returns
        -------
        DataFrame of shape (prototypes, prototypes)
            Their cosines.
        """
        classes = map(
            self._explorer.members, self._fit.prototypes.mixtures_ if labels is None else labels
        )
        keys, means = zip(
            *(((c.name, k), m) for c in classes for k, m in enumerate(c.means)), strict=True
        )
        index = pd.MultiIndex.from_tuples(keys, names=["class", "prototype"])
        return pd.DataFrame(cosine_similarity(means), index, index)

    def hierarchy(self, label: Label, most: int = 5) -> Hierarchy:
        """Split a class into more and more prototypes, and follow its samples.

        Parameters
        ----------
        label : int or str
            A class, by its label or its name.
        most : int, default 5
            The largest number of prototypes.

        Returns
        -------
        Hierarchy
            Each sample's prototype at each level (`groups`), and the `flows` between levels.
        """
        members = self._explorer.members(label)
        points = compress(members.vectors, self._fit.prototypes.power)
        levels = {1: np.zeros(len(points), int)}
        for count in range(2, min(most, count_distinct(points)) + 1):
            found = KMeans(count, n_init=3, random_state=0).fit_predict(points)
            # Numbered by where their samples come from, so that flows cross as little as can be.
            origins = [levels[count - 1][found == k].mean() for k in range(count)]
            levels[count] = np.argsort(np.argsort(origins, kind="stable"))[found]
        groups = pd.DataFrame(
            levels, index=pd.Index(self._store.indices[members.rows], name="index")
        )
        flows = [
            (level, *pair, samples)
            for level in list(levels)[:-1]
            for pair, samples in groups.groupby([level, level + 1]).size().items()
        ]
        return Hierarchy(
            groups, pd.DataFrame(flows, columns=["level", "source", "target", "samples"])
        )

    def shift(self, data: Any, reference: Any = None) -> pd.DataFrame:
        """See how the use of the prototypes has changed in new data.

        Parameters
        ----------
        data
            As for `PCX.predict`.
        reference : optional
            The data to compare with. By default the training set, by its cross-fitted scores.

        Returns
        -------
        DataFrame
            A row for each prototype, the largest `change` first: its `samples`, `share` and
            `outlier_rate`, and the same for the reference.
        """
        table = self._usage(reference).add_suffix("_reference").join(self._usage(data), how="outer")
        counts = ["samples_reference", "share_reference", "samples", "share"]
        table = table.fillna(dict.fromkeys(counts, 0)).reset_index()
        table.insert(
            1, "class_name", [self._store.classes.names[label] for label in table["label"]]
        )
        table["change"] = table["share"] - table["share_reference"]
        return table.sort_values("change", key=abs, ascending=False, ignore_index=True)

    def _usage(self, data: Any) -> pd.DataFrame:
        fit, store = self._fit, self._store
        if data is None:
            flagged = fit.training_p_values() <= self._rate
            columns = store.predictions, fit.prototype, flagged
        else:
            result = self._explorer.judge(data, self._rate)
            columns = result.label, result.prototype, result.is_outlier
        samples = pd.DataFrame(dict(zip(("label", "prototype", "flagged"), columns, strict=True)))
        usage = samples.groupby(["label", "prototype"])["flagged"].agg(
            samples="size", outlier_rate="mean"
        )
        return usage.assign(share=usage["samples"] / len(samples))

    def spray(
        self, label: Label, on: Literal["vectors", "heatmaps"] = "vectors", **options: Any
    ) -> Spray:
        """Cluster all samples of a class by SpRAy.

        Parameters
        ----------
        label : int or str
            A class, by its label or its name.
        on : {"vectors", "heatmaps"}, default "vectors"
        **options
            As for `pcx.spray`.

        Returns
        -------
        Spray
            Its rows are in the order of the store.
        """
        explorer, label = self._explorer, self._store.classes.label(label)
        rows = np.flatnonzero(self._store.targets == label)
        if on == "vectors":
            return spray(self._store.vectors(explorer.layers, rows), **options)
        if on != "heatmaps":
            raise DataError(f"on must be 'vectors' or 'heatmaps', not {on!r}.")
        maps = []
        for row in progress_bar("Making heatmaps", explorer.model.progress, rows):
            inputs, focus = explorer.training.inputs([row]), focus_of_row(explorer, row)
            focus = focus._replace(label=label) if focus.label is None else focus
            heatmap = torch.from_numpy(explorer.heatmaps(inputs, [{}], focus))
            if heatmap.ndim == 3:
                heatmap = torch.nn.functional.adaptive_avg_pool2d(heatmap, _HEATMAP_SIDE)
            maps.append(heatmap.numpy())
        return spray(maps, **options)

    def spray_ranking(self) -> pd.DataFrame:
        """Rank the classes of 20 to 10,000 samples by SpRAy's separability.

        Returns
        -------
        DataFrame
            A row for each class, the most suspicious first.
        """
        sizes, rows = np.bincount(self._store.targets), []
        labels = np.flatnonzero((sizes >= 20) & (sizes <= MAX_SAMPLES)).tolist()
        for label in progress_bar("SpRAy", self._explorer.model.progress, labels):
            result = self.spray(label)
            rows.append(
                (label, self._store.classes.names[label], result.separability, result.n_clusters)
            )
        table = pd.DataFrame(rows, columns=["label", "class_name", "separability", "n_clusters"])
        return table.sort_values("separability", ascending=False, ignore_index=True)
