"""skorch nets with good defaults, and the modules that they size from the data."""

from skens._data._views import TrainValidDataset
from skens._table._encoder import TableEncoder
from skens._utils._public import publish as _publish
from skens.nets._embedding import TableEmbedding
from skens.nets._estimators import NetClassifier, NetRegressor
from skens.nets._modules import MLP, SoftTree

__all__ = [
    "MLP",
    "NetClassifier",
    "NetRegressor",
    "SoftTree",
    "TableEmbedding",
    "TableEncoder",
    "TrainValidDataset",
]

_publish(__name__)
