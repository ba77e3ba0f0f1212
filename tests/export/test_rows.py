"""An export takes any number of rows, however a module counts them."""

import io
import warnings

import pytest
import torch
from torch import nn

from skens import VotingClassifier, WassersteinCombiner
from skens.nets import SoftTree
from tests.export.common import assert_close, check_graph, check_onnx, tensors
from tests.export.test_ensembles import fitted, small


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(6, 5), nn.Linear(5, 3)])

    def forward(self, x):
        x = x.view(len(x), -1)
        for index in range(len(self.layers)):
            x = self.layers[index](x) / len(self.layers[index].weight) ** 0.5
        return x


class Reshaping(Counting):
    def forward(self, x):
        return self.layers[1](self.layers[0](x.view(x.shape[0], -1)))


class Looping(Counting):
    def forward(self, x):
        return super().forward(torch.stack([2 * row for row in x]))


def test_len_keeps_the_batch_size_dynamic_in_a_strict_export_and_in_onnx(blobs):
    ensemble = fitted(VotingClassifier, small(module=Counting), *blobs)
    check_graph(ensemble, blobs[0], strict=True)
    check_onnx(ensemble, blobs[0])
    assert "len" not in globals()


def test_len_warns_where_it_fixes_the_batch_size(blobs):
    module = fitted(VotingClassifier, small(module=Counting), *blobs).to_torch()
    example, shapes = (tensors(blobs[0], slice(3)),), ({0: torch.export.Dim.AUTO},)
    with pytest.warns(UserWarning, match=r"Counting.forward fixes.*x.shape\[0\].*strict=True"):
        torch.export.export(module, example, dynamic_shapes=shapes, strict=False)
    pytest.importorskip("onnx")
    with warnings.catch_warnings(record=True) as caught:  # with torch's own deprecations
        warnings.simplefilter("always")
        torch.onnx.export(module, example, io.BytesIO(), dynamo=False)
    assert any("tensor.shape[0]" in str(each.message) for each in caught)


def test_a_module_that_fixes_the_rows_is_named(blobs):
    module = fitted(VotingClassifier, small(module=Looping), *blobs, vectorize=False).to_torch()
    example, shapes = (tensors(blobs[0], slice(3)),), ({0: torch.export.Dim.AUTO},)
    with pytest.warns(UserWarning, match="Looping.forward fixes the number of rows"):
        torch.export.export(module, example, dynamic_shapes=shapes)
    pytest.importorskip("onnxscript")
    with warnings.catch_warnings(record=True) as caught:  # with torch's own deprecations
        warnings.simplefilter("always")
        shapes = ({0: torch.export.Dim("rows")},)
        torch.onnx.export(module, example, dynamic_shapes=shapes, dynamo=True, verbose=False)
    assert any("fixes the number of rows" in str(each.message) for each in caught)


@pytest.mark.parametrize("options", [{}, {"module": Reshaping}, {"module": SoftTree}])
def test_the_torchscript_exporter(options, blobs):
    runtime, (X, y) = pytest.importorskip("onnxruntime"), blobs
    combiner = WassersteinCombiner(max_iter=12, tol=1.0)
    ensemble, file = (
        fitted(VotingClassifier, small(**options), X, y, combiner=combiner),
        io.BytesIO(),
    )
    names = {"input_names": ["X"], "dynamic_axes": {"X": {0: "rows"}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the exporter's age, and of shapes that are compared
        torch.onnx.export(ensemble.to_torch(), (tensors(X[:3]),), file, dynamo=False, **names)
    session = runtime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])
    assert_close(session.run(None, {"X": tensors(X).numpy()})[0], ensemble.predict_proba(X), 1e-5)
