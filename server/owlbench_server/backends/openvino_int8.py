"""Quantisation of the converted image tower's large matrix products to 8 bits.

The second product of each MLP is not quantised: its inputs have large outliers that 8 bits would clip. For
the others, SmoothQuant (Xiao et al., 2023) first moves half of each input channel's range into the weights,
so that one scale fits a whole input.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from numpy.typing import NDArray

from owlbench.errors import OwlbenchError
from owlbench_server.preprocessing.views import View

_ATTENTION = "ScaledDotProductAttention"

_Float32Array = NDArray[np.float32]


def quantise_model(model: ov.Model, views: Iterable[View]) -> None:
    """Quantise a float32 `model` in place, calibrating the range of each input on `views`."""
    products_by_input = defaultdict(list)
    for product in _select_products(model):
        products_by_input[product.input_value(0)].append(product)
    ranges = _measure_channel_ranges(model, list(products_by_input), views)
    for (source, products), (low, high) in zip(products_by_input.items(), ranges, strict=True):
        weights = [product.input_value(1).get_node().get_data() for product in products]  # each (out, in)
        smoothing = np.sqrt(np.maximum(-low, high).clip(1e-3) / np.abs(np.vstack(weights)).max(0).clip(1e-5))
        smoothed = ops.multiply(source, ops.constant((1 / smoothing)[None, None]))
        quantised = _quantise_input(smoothed, float((low / smoothing).min()), float((high / smoothing).max()))
        for product, matrix in zip(products, weights, strict=True):
            product.input(0).replace_source_output(quantised)
            product.input(1).replace_source_output(_quantise_weights(matrix * smoothing))


def _select_products(model: ov.Model) -> list[ov.Node]:
    """Return each encoder layer's query, key, value, output and first MLP products.

    Node names depend on the exporter, but the topological order does not: three products that share an
    input, the attention, then the output projection and the MLP. Raises OwlbenchError on any other graph.
    """
    nodes = [node for node in model.get_ordered_ops() if node.get_type_name() in ("MatMul", _ATTENTION)]
    layers = [
        nodes[index - 3 : index] + nodes[index + 1 : index + 3]
        for index, node in enumerate(nodes)
        if node.get_type_name() == _ATTENTION
    ]
    if not layers or any(len({node.input_value(0) for node in layer}) != len(layer) - 2 for layer in layers):
        raise OwlbenchError("the model has no transformer layers to quantise to int8; use precision auto")
    return [product for layer in layers for product in layer]


def _measure_channel_ranges(
    model: ov.Model, sources: list[ov.Output], views: Iterable[View]
) -> list[tuple[_Float32Array, _Float32Array]]:
    """Return the per-channel minimum and maximum of each of `sources` over `views`."""
    token_axes = ops.constant(np.array([0, 1]))
    probes = [reduce(source, token_axes) for source in sources for reduce in (ops.reduce_min, ops.reduce_max)]
    compiled_model = ov.Core().compile_model(
        ov.Model(probes, model.get_parameters()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    extrema = [
        np.stack(probe)
        for probe in zip(*(compiled_model(view[None]).to_tuple() for view in views), strict=True)
    ]
    return [(lows.min(0), highs.max(0)) for lows, highs in zip(extrema[::2], extrema[1::2], strict=True)]


def _quantise_input(values: ov.Node, low: float, high: float) -> ov.Output:
    """Return `values` quantised to 256 levels that span `low` to `high` and include exactly zero."""
    step = (max(high, 0) - min(low, 0)) / 255
    first_level = round(min(low, 0) / step)
    bounds = [ops.constant(np.float32(level * step)) for level in (first_level, first_level + 255)]
    return ops.fake_quantize(values, *bounds, *bounds, 256).output(0)


def _quantise_weights(matrix: _Float32Array) -> ov.Output:
    """Return a constant of `matrix` quantised to symmetric int8, with one scale per row."""
    step = np.abs(matrix).max(1, keepdims=True).clip(1e-12) / 127
    levels = ops.constant(np.round(matrix / step).astype(np.int8))
    return ops.multiply(ops.convert(levels, "f32"), ops.constant(step)).output(0)
