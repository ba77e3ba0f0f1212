"""Compare an exported module with its estimator: eagerly, as a graph, and in onnxruntime."""

import warnings

import numpy as np
import pytest
import torch
from sklearn.base import is_classifier

from skens import to_torch


def tensors(X, rows=slice(None), dtype=torch.float32):
    if isinstance(X, dict):
        return {key: tensors(part, rows, dtype) for key, part in X.items()}
    X = torch.tensor(np.asarray(X)[rows])
    return X.to(dtype) if X.is_floating_point() else X


def prediction(estimator, X):
    return estimator.predict_proba(X) if is_classifier(estimator) else estimator.predict(X)


def assert_close(found, expected, tolerance):
    found = found.detach().numpy() if torch.is_tensor(found) else found
    assert found.shape == expected.shape
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def check_eager(estimator, X, tolerance=1e-5):
    """The module gives the estimator's prediction for all rows and for one."""
    module, expected = to_torch(estimator), prediction(estimator, X)
    for rows in (slice(None), slice(1)):
        found = module(tensors(X, rows))
        assert found.dtype == torch.float32
        assert_close(found, expected[rows], tolerance)
    return module


def _any_rows(X):
    rows = {0: torch.export.Dim("rows")}
    return (dict.fromkeys(X, rows) if isinstance(X, dict) else rows,)


def check_graph(estimator, X, tolerance=1e-5, table=None, **options):
    """So does its graph, for other numbers of rows than the example's. X may encode a `table`."""
    example = (tensors(X, slice(3)),)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own deprecations
        program = torch.export.export(
            to_torch(estimator), example, dynamic_shapes=_any_rows(X), **options
        )
        graph = program.module()
    expected = prediction(estimator, X if table is None else table)
    for rows in (slice(None), slice(1)):
        assert_close(graph(tensors(X, rows)), expected[rows], tolerance)
    return program


def check_onnx(estimator, X, tolerance=1e-5, example_rows=3, table=None):
    """And so does onnxruntime."""
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    example = {"X": tensors(X, slice(example_rows))}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            to_torch(estimator),
            kwargs=example,
            dynamic_shapes=_any_rows(X),
            dynamo=True,
            verbose=False,
        )
    model = program.model_proto
    session = runtime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    expected = prediction(estimator, X if table is None else table)
    for rows in (slice(None), slice(1)):
        given = tensors(X, rows)
        parts = given.values() if isinstance(given, dict) else [given]
        feed = {node.name: x.numpy() for node, x in zip(session.get_inputs(), parts, strict=True)}
        assert_close(session.run(None, feed)[0], expected[rows], tolerance)
    return model
