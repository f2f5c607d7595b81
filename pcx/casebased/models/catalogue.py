"""The names that a file may use. Files never name code."""

from typing import Any

from pcx.casebased.models.pipnet import PIPNet
from pcx.casebased.models.protopnet import ProtoPNet
from pcx.casebased.models.protopool import ProtoPool
from pcx.casebased.models.protopshare import ProtoPShare
from pcx.casebased.models.prototree import ProtoTree
from pcx.casebased.models.tesnet import TesNet
from pcx.casebased.parts.similarity import Cosine, DotProduct, Euclidean

MODELS: dict[str, Any] = {
    model.__name__.lower(): model
    for model in (ProtoPNet, ProtoTree, ProtoPool, PIPNet, ProtoPShare, TesNet)
}
SIMILARITIES: dict[str, Any] = {kind.__name__: kind for kind in (Euclidean, Cosine, DotProduct)}
