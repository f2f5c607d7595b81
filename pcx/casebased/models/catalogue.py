"""The names that a file may use. Files never name code."""

from typing import Any

from pcx.casebased.model import CaseBasedModel
from pcx.casebased.models.pipnet import PIPNet
from pcx.casebased.models.protopnet import ProtoPNet
from pcx.casebased.models.protopool import ProtoPool
from pcx.casebased.models.protopshare import ProtoPShare
from pcx.casebased.models.prototree import ProtoTree
from pcx.casebased.models.tesnet import TesNet
from pcx.casebased.parts.backbone import Backbone
from pcx.casebased.parts.similarity import Cosine, DotProduct, Euclidean, Similarity

MODELS: dict[str, type[CaseBasedModel]] = {
    model.__name__.lower(): model
    for model in (ProtoPNet, ProtoTree, ProtoPool, PIPNet, ProtoPShare, TesNet)
}
SIMILARITIES: dict[str, type[Similarity]] = {
    kind.__name__: kind for kind in (Euclidean, Cosine, DotProduct)
}


def build_model(name: str, backbone: Backbone, **arguments: Any) -> CaseBasedModel:
    """Build the model that a file names, in any case of letters, with its arguments."""
    return MODELS[name.lower()](backbone, **arguments)
