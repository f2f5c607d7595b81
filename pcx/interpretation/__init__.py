"""Interpretation methods behind one interface, so that the same metrics score them all."""

from pcx.interpretation.attribution import Attribution
from pcx.interpretation.concepts import Concepts
from pcx.interpretation.method import Explained, Method
from pcx.interpretation.particul import CODE, Particul
from pcx.interpretation.patches import Patches
from pcx.interpretation.topics import Topics
from pcx.interpretation.vebi import VEBI

__all__ = [
    "CODE",
    "VEBI",
    "Attribution",
    "Concepts",
    "Explained",
    "Method",
    "Particul",
    "Patches",
    "Topics",
]
