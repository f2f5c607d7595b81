"""Scores for a method: OOD detection, and the quality of prototypes."""

from pcx.evaluation.metrics import ood_metrics
from pcx.evaluation.ood import ood_benchmark
from pcx.evaluation.ood_results import OODResults
from pcx.evaluation.quality import prototype_quality

__all__ = ["OODResults", "ood_benchmark", "ood_metrics", "prototype_quality"]
