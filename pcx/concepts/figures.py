"""`run.plot`: gathers what each figure shows, and hands it to `pcx.views`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.decomposition import PCA

from pcx.concepts.explorer import Explorer
from pcx.concepts.factors.wording import MACHINE_NAMES
from pcx.concepts.inputs import subject_of
from pcx.concepts.ranking import By
from pcx.concepts.strategies import Strategies
from pcx.errors import DataError
from pcx.prototypes.matching import compress
from pcx.run.risk import of_calibration
from pcx.views import distributions, gallery, relations, scores

Label = int | str


class Figures:
    """What `run.plot` offers. Each method returns its figure or axes, and none calls `show`."""

    def __init__(self, explorer: Explorer) -> None:
        self._explorer, self._training, self._fit = explorer, explorer.training, explorer.fit
        self._strategies = Strategies(explorer)

    def factors(self, label: Label, samples: int = 6) -> Figure:
        """Draw a class's factors, each with its share and its clearest examples.

        Parameters
        ----------
        label : int or str
            A class, by its label or its name.
        samples : int, default 6
            How many for each factor.

        Returns
        -------
        Figure
        """
        factors, members = self._explorer.factors, self._explorer.members(label)
        names, shares = factors.names(members.label), factors.of(members.label).of_class(members)
        examples = factors.examples(members.label, list(range(len(names))), samples)
        rows = {}
        for k, name in enumerate(names):
            lines = [name.caption(), f"{shares[k]:z.0%}", factors.context_note(members.label, k)]
            rows["\n".join(filter(None, lines))] = examples[k]
        note = f"{shares[-1]:.0%} of the relevance belongs to no factor."
        if any(name.is_guess for name in names):
            note += f" {MACHINE_NAMES}"
        return gallery.plot_gallery(f"Factors of {members.name}", rows, note)

    def prototypes(self, label: Label, samples: int = 6) -> Figure:
        """Draw a class's prototypes, each with what sets it apart, and typical samples.

        Their heatmaps show the factors that the prototype uses more than the rest of its class.

        Parameters
        ----------
        label : int or str
            A class, by its label or its name.
        samples : int, default 6
            How many for each prototype.

        Returns
        -------
        Figure
        """
        factors, members, rows = self._explorer.factors, self._explorer.members(label), {}
        for k, name in enumerate(self._prototype_labels(label, ", ")):
            shown = [(x.picture, x.heatmap) for x in factors.typical(members, k, samples)]
            rows[": ".join(filter(None, [name, factors.what_sets_apart(members, k)]))] = shown
        return gallery.plot_prototypes(f"Prototypes of {members.name}", rows)

    def concepts(self, label: Label, each: int = 3, references: int = 5) -> Figure:
        """Draw how much each prototype of a class uses its main concepts.

        Parameters
        ----------
        label : int or str
            A class, by its label or its name.
        each : int, default 3
            How many concepts to take from each prototype.
        references : int, default 5
            How many samples show a concept.

        Returns
        -------
        Figure
        """
        explorer, members = self._explorer, self._explorer.members(label)
        concepts = members.top_concepts(each)
        crops = explorer.crops(concepts, count=references)
        return gallery.plot_matrix(
            f"Concepts of {members.name}",
            {explorer.fit.notes.concept(concept): crops[concept] for concept in concepts},
            {
                name: self._training.close_ups(members.typical(k, 1))[0]
                for k, name in enumerate(self._prototype_labels(label, "\n"))
            },
            members.means[:, concepts].T,
        )

    def references(
        self,
        concepts: int | Sequence[int],
        by: By = "relevance",
        label: Label | None = None,
        samples: int = 8,
    ) -> Figure:
        """Draw the samples that use each concept most, cropped to it.

        Parameters
        ----------
        concepts : int or list of int
        by, label
            As for `run.concepts.references`.
        samples : int, default 8
            How many for each concept.

        Returns
        -------
        Figure
        """
        crops = self._explorer.crops(np.ravel(concepts).tolist(), by, label, samples)
        rows = {self._fit.notes.concept(concept): pictures for concept, pictures in crops.items()}
        return gallery.plot_gallery(f"Reference samples, by {by}", rows)

    def classes_using(self, concept: int, classes: int = 5, samples: int = 6) -> Figure:
        """Draw the classes that use a concept most, with their samples.

        Parameters
        ----------
        concept : int
        classes, samples : int
            How many classes, and how many samples of each.

        Returns
        -------
        Figure
        """
        explorer = self._explorer
        rows = {
            f"{row.class_name}\n{row.value:.1%} of relevance": explorer.crops(
                [concept], label=row.label, count=samples
            )[concept]
            for row in explorer.classes_using(concept).head(classes).itertuples()
        }
        return gallery.plot_gallery(f"Classes that use {explorer.fit.notes.concept(concept)}", rows)

    def heatmaps(
        self, x: Any, concepts: Any, label: Label | None = None, *, target: int | None = None
    ) -> Figure:
        """Draw one input, and where each concept supports (red) or opposes (blue) the class.

        Parameters
        ----------
        x, concepts, label, target
            As for `PCX.heatmaps`.

        Returns
        -------
        Figure
        """
        inputs, focus = subject_of(self._explorer, x, label, target)
        concepts = [concepts] if isinstance(concepts, int | np.integer | dict) else list(concepts)
        maps = self._explorer.heatmaps(inputs, concepts, focus)
        notes = self._fit.notes
        names = (
            str(c) if isinstance(c, dict) else notes.concept_list(np.ravel(c).tolist())
            for c in concepts
        )
        frame = self._training.frame(inputs, self._explorer.target(inputs, focus).row)
        titled = dict(zip(names, map(frame.cut, maps), strict=True))
        return gallery.plot_heatmaps(frame.picture, titled)

    def likelihoods(self, label: Label, x: Any = None, ax: Axes | None = None) -> Axes:
        """Draw the cross-fitted log-likelihoods of a class's training samples.

        Parameters
        ----------
        label : int or str
            A class, by its label or its name.
        x : tensor, image or path, optional
            An input to highlight.
        ax : Axes, optional
            By default a new figure.

        Returns
        -------
        Axes
        """
        members, highlighted = self._explorer.members(label), None
        if x is not None:
            match = self._fit.prototypes.match(
                np.array([members.label]), self._vector(x, members.label)
            )
            highlighted = float(match.log_likelihood[0])
        values = self._fit.prototypes.held_out_likelihoods_[members.rows]
        return distributions.plot_likelihoods(
            members.name, values[np.isfinite(values)], highlighted, ax
        )

    def map(self, label: Label, x: Any = None, ax: Axes | None = None) -> Axes:
        """Draw a class's samples along their two main directions, coloured by prototype.

        Parameters
        ----------
        label : int or str
            A class, by its label or its name.
        x : tensor, image or path, optional
            An input to highlight.
        ax : Axes, optional
            By default a new figure.

        Returns
        -------
        Axes
        """
        members, power = self._explorer.members(label), self._fit.prototypes.power
        if min(members.vectors.shape) < 2:
            raise DataError(
                f"A map needs two samples and two concepts, which {members.name!r} lacks."
            )
        plane = PCA(2, random_state=0)
        points = plane.fit_transform(compress(members.vectors, power))
        highlighted = None
        if x is not None:
            highlighted = plane.transform(compress(self._vector(x, members.label), power))[0]
        names = self._prototype_labels(label, ", ")
        return distributions.plot_map(
            members.name, points, members.prototype, names, highlighted, ax
        )

    def similarity(self, labels: list[Label] | None = None, ax: Axes | None = None) -> Axes:
        """Draw the cosines between classes, or between prototypes.

        Parameters
        ----------
        labels : list, optional
            The classes whose prototypes to compare. By default all classes, each as a whole.
        ax : Axes, optional
            By default a new figure.

        Returns
        -------
        Axes
        """
        if labels is None:
            table = self._strategies.class_similarity()
        else:
            table = self._strategies.prototype_similarity(labels)
        return relations.plot_similarity(table, ax)

    def hierarchy(self, label: Label, most: int = 5, ax: Axes | None = None) -> Axes:
        """Draw how a class's samples regroup as its number of prototypes grows.

        Parameters
        ----------
        label : int or str
            A class, by its label or its name.
        most : int, default 5
            The largest number of prototypes.
        ax : Axes, optional
            By default a new figure.

        Returns
        -------
        Axes
        """
        name = self._explorer.members(label).name
        return relations.plot_hierarchy(name, *self._strategies.hierarchy(label, most), ax)

    def risk_coverage(self, table: pd.DataFrame | None = None, ax: Axes | None = None) -> Axes:
        """Draw how often accepted predictions are wrong, as more of them are accepted.

        Parameters
        ----------
        table : DataFrame, optional
            From `PCX.risk_coverage`. By default that of the calibration's samples.
        ax : Axes, optional
            By default a new figure.

        Returns
        -------
        Axes
        """
        table = of_calibration(self._fit.risk_coverage) if table is None else table
        return scores.plot_risk_coverage(table, ax)

    def _vector(self, x: Any, label: int) -> np.ndarray:
        return self._explorer.target(*subject_of(self._explorer, x, label)).vector[None]

    def _prototype_labels(self, label: Label, joint: str) -> list[str]:
        members = self._explorer.members(label)
        return [
            f"{self._fit.notes.prototype(members.label, k)}{joint}{share:.0%}"
            for k, share in enumerate(members.shares)
        ]
