"""Learn what a trained PyTorch model relies on, and whether one prediction can be trusted."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pcx.errors import (
    CorrectionError,
    DataError,
    MismatchError,
    ModelError,
    NotFittedError,
    PCXError,
    StoreError,
    UnsupportedOperationError,
)

if TYPE_CHECKING:
    from pcx.audit.findings import Audit
    from pcx.concepts.crp_files import export_crp
    from pcx.concepts.explain import Explanation
    from pcx.concepts.names.encoders import Encoder
    from pcx.concepts.spray import spray
    from pcx.data.layouts import Split
    from pcx.data.preprocessing import Preprocessing
    from pcx.data.rows import Rows
    from pcx.estimator import PCX
    from pcx.extraction.extract import extract
    from pcx.model.check import check
    from pcx.model.concept_model import ConceptModel
    from pcx.model.crp import CRP
    from pcx.model.loading import load_model
    from pcx.model.tasks import (
        Detection,
        Embedding,
        MultiLabel,
        Regression,
        Segmentation,
        Targets,
        Task,
    )
    from pcx.prototypes.class_prototypes import ClassPrototypes
    from pcx.prototypes.mixture import PrototypeMixture
    from pcx.prototypes.scores.protocol import Score
    from pcx.relevance.bases import ConceptBasis, Directions
    from pcx.relevance.operations import register_rule
    from pcx.relevance.outputs import Candidates
    from pcx.results import Prediction
    from pcx.run.drift import Drift
    from pcx.store.reader import RelevanceStore

__version__ = "0.3.0"
__all__ = [
    "CRP",
    "PCX",
    "Audit",
    "Candidates",
    "ClassPrototypes",
    "ConceptBasis",
    "ConceptModel",
    "CorrectionError",
    "DataError",
    "Detection",
    "Directions",
    "Drift",
    "Embedding",
    "Encoder",
    "Explanation",
    "MismatchError",
    "ModelError",
    "MultiLabel",
    "NotFittedError",
    "PCXError",
    "Prediction",
    "Preprocessing",
    "PrototypeMixture",
    "Regression",
    "RelevanceStore",
    "Rows",
    "Score",
    "Segmentation",
    "Split",
    "StoreError",
    "Targets",
    "Task",
    "UnsupportedOperationError",
    "check",
    "export_crp",
    "extract",
    "load_model",
    "register_rule",
    "spray",
]

# Imported on first use, since torch takes seconds and `pcx --help` should not.
_MODULES = {
    "Audit": "audit.findings",
    "CRP": "model.crp",
    "Candidates": "relevance.outputs",
    "ClassPrototypes": "prototypes.class_prototypes",
    "ConceptBasis": "relevance.bases",
    "ConceptModel": "model.concept_model",
    "Detection": "model.tasks",
    "Directions": "relevance.bases",
    "Drift": "run.drift",
    "Embedding": "model.tasks",
    "Encoder": "concepts.names.encoders",
    "Explanation": "concepts.explain",
    "MultiLabel": "model.tasks",
    "PCX": "estimator",
    "Prediction": "results",
    "Preprocessing": "data.preprocessing",
    "PrototypeMixture": "prototypes.mixture",
    "Regression": "model.tasks",
    "RelevanceStore": "store.reader",
    "Rows": "data.rows",
    "Score": "prototypes.scores.protocol",
    "Segmentation": "model.tasks",
    "Split": "data.layouts",
    "Targets": "model.tasks",
    "Task": "model.tasks",
    "check": "model.check",
    "export_crp": "concepts.crp_files",
    "extract": "extraction.extract",
    "load_model": "model.loading",
    "register_rule": "relevance.operations",
    "spray": "concepts.spray",
}


def __getattr__(name: str) -> Any:
    if name in ("casebased", "demo", "evaluation", "interpretation", "revise"):
        return import_module(f"pcx.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'pcx' has no attribute {name!r}")
    return getattr(import_module(f"pcx.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
