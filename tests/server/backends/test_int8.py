"""The structure of the int8 tower. Converting it needs no VNNI, so these run on every CPU."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from owlbench import OwlbenchError
from owlbench_server.backends.openvino_export import export_towers
from owlbench_server.backends.openvino_int8 import quantise_model


def test_attention_and_first_mlp_products_are_quantised(tiny_model, tmp_path):
    export_towers(tiny_model, "int8", tmp_path)
    model = ov.Core().read_model(tmp_path / "image.xml")
    weight_shapes = [
        tuple(node.input_value(1).shape)
        for node in model.get_ordered_ops()
        if node.get_type_name() == "MatMul"
        and node.input_value(0).get_node().get_type_name() == "FakeQuantize"
    ]
    # Two layers of width 32: query, key, value and output, then the MLP's (64, 32) but not its (32, 64).
    assert weight_shapes == ([(32, 32)] * 4 + [(64, 32)]) * 2
    assert list(model.input().shape) == [1, 96, 96, 3]


def test_quantise_rejects_a_model_without_attention_layers():
    values = ops.parameter([1, 4], np.float32)
    model = ov.Model([ops.matmul(values, ops.constant(np.eye(4, dtype=np.float32)), False, True)], [values])
    with pytest.raises(OwlbenchError, match="no transformer layers"):
        quantise_model(model, [])
