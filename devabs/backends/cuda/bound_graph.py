"""An NVIDIA graph's one executable, and all that is set in it before a launch."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import torch

from devabs.backends.cuda import driver
from devabs.backends.cuda.addresses import Addresses
from devabs.backends.cuda.gather import Gather
from devabs.backends.cuda.resizing import Resizer
from devabs.backends.cuda.rng import TorchBoundGraph
from devabs.overrides import Bindings, DeviceOpOverrides

_data_ptr = torch.Tensor.data_ptr


class NvidiaBoundGraph(TorchBoundGraph):
    """A graph with device-updatable nodes may have one executable only, so this replaces the graph's own."""

    def __init__(self, ops: DeviceOpOverrides, graph: Any, bindings: Bindings, index: int) -> None:
        super().__init__(ops, graph, bindings, index)
        if bindings.moving:
            try:
                self._addresses = Addresses(graph, bindings)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError) as error:
                self.why_not_moved = str(error).partition("\n")[0]
        self._gather = Gather(bindings.copied, index)
        self._resizer = Resizer(bindings.kernels, index) if bindings.kernels else None
        self._first_nodes = self._put_first(self._gather.launches + ([self._resizer.launch] if self._resizer else []))
        graph.instantiate()
        self._executable = driver.executable_of(graph)
        if bindings.moving and not self.why_not_moved:
            try:  # A node that the driver cannot update refuses now.
                self._addresses.set(self._executable, bindings.moving, lambda nodes: None)
            except RuntimeError as error:
                self.why_not_moved = str(error)
        if self._resizer:
            self._upload()
        # torch's replay gives kernels their seed and offset, also those of a custom operator.
        self._needs_torch = bindings.uses_rng or bindings.has_custom_operators
        self._run = functools.partial(driver.direct("cuGraphLaunch", 2), int(self._executable))
        self._set_parameters = functools.partial(
            driver.direct("cuGraphExecKernelNodeSetParams", 3), int(self._executable)
        )

    def _put_first(self, launches: list[Any]) -> list[tuple[int, int]] | None:
        """Return each new node, with the address of its launch."""
        try:
            nodes = driver.put_first(self.graph.raw_cuda_graph(), launches)
            return [(int(node), launch.getPtr()) for node, launch in zip(nodes, launches)]
        except RuntimeError as error:  # A driver for CUDA before 12.3 lacks the call.
            if self._resizer:
                raise
            logging.getLogger("devabs").warning("a graph's inputs will be copied by launches of their own: %s", error)
            return None

    def launch(self, stream: Any, inputs: Sequence[torch.Tensor], values: Sequence[Any], speculative: bool) -> bool:
        if self._first_nodes is None:
            return super().launch(stream, inputs, values, speculative)
        index, gather = self.index, self._gather
        raw = torch._C._cuda_getCurrentRawStream(index)
        # The last of these also binds the device's context to a new thread.
        if (
            raw != stream.cuda_stream
            or torch._C._cuda_getDevice() != index
            or torch._C._cuda_isCurrentStreamCapturing()
        ):
            return False
        gather.table[gather.sources] = list(map(_data_ptr, inputs))
        for place, slot, itemsize in gather.lengths:
            gather.table[place] = values[slot] * itemsize
        if self._resizer:
            self._resizer.set(values, stream)
        for node, launch in self._first_nodes:
            if status := self._set_parameters(node, launch):
                raise driver.error("cuGraphExecKernelNodeSetParams", status)
        if self._needs_torch or self.ops.replay_is_wrapped:
            self.replay(stream, values, speculative)
            return True
        if status := self._run(raw or driver.LEGACY_STREAM):
            raise driver.error("cuGraphLaunch", status)
        return True

    def move(self, stream: Any, tensors: Sequence[torch.Tensor]) -> None:
        def wait_for(nodes: list[int]) -> None:
            if self._resizer and not self._resizer.nodes.isdisjoint(nodes):
                stream.synchronize()  # The host may not set a node while a replay is updating it.

        self._addresses.set(self._executable, tensors, wait_for)
        if self._resizer:
            self._upload()

    def _upload(self) -> None:
        """The driver asks for this before the first launch, and after each change from the host."""
        stream = torch._C._cuda_getCurrentRawStream(self.index) or driver.LEGACY_STREAM
        driver.call("cuGraphUpload", self._executable, stream)
