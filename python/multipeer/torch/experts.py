"""Expert dispatch and combine on ordinary tensors, with gradients.

Both calls are collective, and so are their backward passes: all members must reach them in the
same order, also those with no rows. They copy out of the layer's buffers, so any number of a
model's layers can share one `Experts`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._errors import BadArgumentError
from .._experts import Experts
from .._status import Status
from .._window import Window


def _plain(tensor: Tensor) -> Tensor:
    """Returns a tensor that a dispatch can read. A view, such as a gradient, may start anywhere."""
    tensor = tensor.detach().contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


@dataclass(frozen=True)
class _Route:
    """A routing that is kept, and the moves of rows along it."""

    layer: Experts
    handle: Tensor
    tokens: int
    received: int
    assignments: int

    def view(self, window: Window, dtype: str, *shape: int) -> Tensor:
        return torch.from_dlpack(window.array(dtype, (self.assignments, *shape)))

    def take(self, fp8: bool = False) -> Tensor:
        """Returns the row of each assignment, after a dispatch."""
        layer, rows = self.layer, self.view(self.layer.rows, "int32")
        shape = self.received, layer.hidden
        if not fp8:
            return torch.from_dlpack(layer.received.array("bfloat16", shape)).index_select(0, rows)
        values = torch.from_dlpack(layer.received.array("uint8", shape)).view(torch.float8_e4m3fn)
        scales = torch.from_dlpack(layer.scales.array("float32", (shape[0], shape[1] // 128, 1)))
        wide = values.unflatten(1, (-1, 128)).float() * scales
        return wide.bfloat16().flatten(1).index_select(0, rows)

    def sum(self, rows: Tensor, **how: Any) -> Tensor:
        self.view(self.layer.outputs, "bfloat16", self.layer.hidden).copy_(rows)
        sums = rows.new_empty(self.tokens, self.layer.hidden)
        self.layer.combine(sums, handle=self.handle, **how)
        return sums


@dataclass(frozen=True)
class Dispatched:
    """What this rank's experts get."""

    rows: Tensor
    """A row of bfloat16 for each assignment, by expert."""
    sizes: list[int]
    """The rows of each of the rank's experts, padding included."""
    _weights: Tensor
    _route: _Route


class _Dispatch(torch.autograd.Function):  # type: ignore[misc]
    """Ties the result of a dispatch that has been made to its tokens and weights."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weights: Tensor, route: _Route, fp8: bool) -> Any:
        ctx.route, ctx.shape = route, weights.shape
        return route.take(fp8), route.view(route.layer.weights, "float32").clone()

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, of_rows: Tensor, of_row_weights: Tensor) -> Any:
        route, of_weights = ctx.route, of_row_weights.new_empty(ctx.shape)
        route.view(route.layer.weights, "float32").copy_(of_row_weights)
        return route.sum(of_rows, weighted=False, weights=of_weights), of_weights, None, None


class _Combine(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, outputs: Tensor, row_weights: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        ctx.save_for_backward(outputs, row_weights)
        return route.sum(outputs)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, of_sums: Tensor) -> Any:
        route, (outputs, row_weights) = ctx.route, ctx.saved_tensors
        route.layer.dispatch(_plain(of_sums), handle=route.handle)
        rows = route.take().float()
        return (rows * row_weights[:, None]).bfloat16(), (rows * outputs).sum(1), None


def dispatch(
    layer: Experts, tokens: Tensor, ids: Tensor, weights: Tensor, *, fp8: bool = False
) -> Dispatched:
    """Sends tokens of bfloat16 to their experts, and waits for the stream to learn the sizes.

    With `fp8` they travel in FP8, and are widened again. Their gradient ignores that rounding.
    """
    handle = torch.empty(layer.handle_bytes, dtype=torch.uint8, device=tokens.device)
    layer.dispatch(_plain(tokens), _plain(ids), _plain(weights), fp8=fp8, handle=handle)
    routing = layer.routing()
    if routing.status != Status.OK:
        raise BadArgumentError(f"the batch cannot be routed: {routing}")
    received = routing.assignments if layer.grouped else routing.received
    route = _Route(layer, handle, len(tokens), received, routing.assignments)
    sizes = torch.from_dlpack(layer.offsets.array("int32", len(layer.local) + 1)).diff().tolist()
    rows, row_weights = _Dispatch.apply(tokens, weights, route, fp8)
    return Dispatched(rows, sizes, row_weights, route)


def combine(outputs: Tensor, dispatched: Dispatched) -> Tensor:
    """Returns each token's sum of its outputs by its weights. They are like `dispatched.rows`."""
    if (outputs.shape, outputs.dtype) != (dispatched.rows.shape, torch.bfloat16):
        raise BadArgumentError(
            f"outputs is {tuple(outputs.shape)} of {outputs.dtype}: "
            f"give {tuple(dispatched.rows.shape)} of bfloat16"
        )
    return _Combine.apply(outputs, dispatched._weights, dispatched._route)
