"""Models with prototypes built in: ProtoPNet and its relatives."""

# Each layer imports only from those before it:
# parts, network, checkpoint, training and inspection, model, models, files.

from pcx.casebased.files.loading import load_checkpoint
from pcx.casebased.inspection.local import CaseExplanation
from pcx.casebased.model import CaseBasedModel, Decision
from pcx.casebased.models.pipnet import PIPNet
from pcx.casebased.models.protopnet import ProtoPNet
from pcx.casebased.models.protopool import ProtoPool
from pcx.casebased.models.protopshare import ProtoPShare
from pcx.casebased.models.prototree import ProtoTree
from pcx.casebased.models.tesnet import TesNet
from pcx.casebased.parts.backbone import Backbone

__all__ = [
    "Backbone",
    "CaseBasedModel",
    "CaseExplanation",
    "Decision",
    "PIPNet",
    "ProtoPNet",
    "ProtoPShare",
    "ProtoPool",
    "ProtoTree",
    "TesNet",
    "load_checkpoint",
]
