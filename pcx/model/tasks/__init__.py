"""What is explained: one file for each task, and the choice among them."""

from pcx.model.tasks.classification import Classification
from pcx.model.tasks.detection import Detection
from pcx.model.tasks.embedding import Embedding
from pcx.model.tasks.multilabel import MultiLabel
from pcx.model.tasks.names import task_of
from pcx.model.tasks.protocol import BuiltIn, Targets, Task
from pcx.model.tasks.regression import Regression
from pcx.model.tasks.segmentation import Segmentation

__all__ = [
    "BuiltIn",
    "Classification",
    "Detection",
    "Embedding",
    "MultiLabel",
    "Regression",
    "Segmentation",
    "Targets",
    "Task",
    "task_of",
]
