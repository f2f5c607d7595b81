"""Giving the samples of a source their boxes or masks."""

from typing import Any

from pcx.data.sources import Source


def with_annotations(source: Source, kind: str, annotations: Any = None) -> Source:
    """Give the same samples with "boxes" or "masks" as labels, or else with no labels."""
    raise NotImplementedError
