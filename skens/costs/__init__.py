"""Build matrices that relate the members' labels to the target labels.

Each builder returns a labelled matrix. A combiner accepts it as either `cost` or `kernel`, and
aligns it by label.
"""

from skens._utils._public import publish as _publish
from skens.costs._counts import from_confusion, from_cooccurrence
from skens.costs._matrices import AttributeTable, Cost, Similarity
from skens.costs._structure import from_graph, from_hierarchy, from_mapping
from skens.costs._values import from_values
from skens.costs._vectors import from_attributes, from_embeddings
from skens.costs._vocabularies import from_vocabularies

__all__ = [
    "AttributeTable",
    "Cost",
    "Similarity",
    "from_attributes",
    "from_confusion",
    "from_cooccurrence",
    "from_embeddings",
    "from_graph",
    "from_hierarchy",
    "from_mapping",
    "from_values",
    "from_vocabularies",
]

_publish(__name__)
