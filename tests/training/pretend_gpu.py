"""Stand-ins for CUDA's graphs and its reports of waiting, so that a CPU runs skens's GPU code.

They show what skens captures, when it releases it, and that a replay of the same kernels on the
same memory gives the right numbers. They can't show what CUDA refuses; tests/gpu does.
"""

import contextlib
import functools
import sys
import warnings
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from skens._training import _grouping
from skens._utils._tensors import send

aten = torch.ops.aten
READS = (aten._local_scalar_dense.default, aten.nonzero.default)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


class Graph(TorchDispatchMode):
    """Repeats the kernels that it saw. They have run once by then, so it skips the first replay."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.kernels, self.replays, self.is_alive = gpu, [], 0, False
        gpu.graphs.append(self)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            call = tree_map_only(torch.Tensor, aten.detach, (args, kwargs or {}, result))
            self.kernels.append((func, *call))
        return result

    def capture_begin(self, pool, capture_error_mode):
        self.is_alive, self.waits = True, self.gpu.waits
        self.watch = Watch(self.gpu).__enter__()
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self.watch.__exit__(None, None, None)
        assert self.gpu.waits == self.waits, "a capture can't wait"

    @torch.no_grad()
    def replay(self):
        assert self.is_alive
        self.replays += 1
        for func, args, kwargs, result in self.kernels if self.replays > 1 else ():
            for old, new in zip(tensors(result), tensors(func(*args, **kwargs)), strict=True):
                if address(old) != address(new):
                    old.copy_(new)

    def reset(self):
        self.is_alive = False


class Watch(TorchDispatchMode):
    """Notes where values are read, and where a tensor from the host is used without `send`."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __enter__(self):
        self.gpu.watchers += 1
        return super().__enter__()

    def __exit__(self, *error):
        self.gpu.watchers -= 1
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        from_host = any(address(x) in self.gpu.on_host for x in tensors(args))
        # These two make the results of torch.tensor and torch.from_numpy.
        if func is aten.lift_fresh.default or (func is aten._to_copy.default and from_host):
            if result.ndim and result.numel():
                self.gpu.on_host[address(result)] = result
        elif func in READS or (from_host and not func.is_view):
            self.gpu.wait()
        return result


class PretendGPU:
    """With this, `device="cpu"` takes the branches of a GPU."""

    def __init__(self, monkeypatch):
        self.graphs, self.on_host, self.waits, self.watchers = [], {}, 0, 0
        self._warning = contextlib.ExitStack()
        self._warns = False
        for name in ("current_stream", "Stream", "stream", "device", "graph_pool_handle"):
            monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
        monkeypatch.setattr("skens._training._graphs._stream_of", mock.Mock())
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: Graph(self))
        monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
        monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", self._set_mode)
        monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        monkeypatch.setattr(_grouping, "has_graphs", lambda device: True)
        for name in ("tolist", "cpu"):
            monkeypatch.setattr(torch.Tensor, name, self._waiting(getattr(torch.Tensor, name)))
        for name, module in list(sys.modules.items()):
            if name.startswith("skens.") and vars(module).get("send") is send:
                monkeypatch.setattr(module, "send", self._send)

    @property
    def replays(self):
        return sum(graph.replays for graph in self.graphs)

    @property
    def alive(self):
        return sum(graph.is_alive for graph in self.graphs)

    def wait(self):
        self.waits += bool(self.watchers)
        if self._warns:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def _set_mode(self, mode):
        self._warning.close()
        self._warns = mode == "warn"
        if self._warns:
            self._warning.enter_context(Watch(self))

    def _waiting(self, method):
        return functools.wraps(method)(lambda tensor: (self.wait(), method(tensor))[1])

    def _send(self, tensor, device, dtype=None):
        self.on_host.pop(address(tensor), None)
        return send(tensor, device, dtype)
