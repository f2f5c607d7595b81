"""Scores for a method: OOD detection, and the quality of prototypes and of explanations."""

from pcx.evaluation.explanations.benchmark import explanation_benchmark
from pcx.evaluation.explanations.faithfulness import deletion, perturbation
from pcx.evaluation.explanations.overlap import coverage, pointing_game
from pcx.evaluation.explanations.results import ExplanationResults
from pcx.evaluation.explanations.robustness import jpeg_stability, misalignment
from pcx.evaluation.explanations.sanity import randomisation
from pcx.evaluation.metrics import aurc, ood_metrics
from pcx.evaluation.ood import ood_benchmark
from pcx.evaluation.ood_results import OODResults
from pcx.evaluation.quality import prototype_quality

__all__ = [
    "ExplanationResults",
    "OODResults",
    "aurc",
    "coverage",
    "deletion",
    "explanation_benchmark",
    "jpeg_stability",
    "misalignment",
    "ood_benchmark",
    "ood_metrics",
    "perturbation",
    "pointing_game",
    "prototype_quality",
    "randomisation",
]
