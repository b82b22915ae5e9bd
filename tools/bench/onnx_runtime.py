"""ONNX Runtime's product with 4-bit weights, `MatMulNBits`."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor


class Weights:
    """Copies of a weight with `codes` from -8 to 7, and one of `scales` for each 32 of them.

    An `accuracy_level` of 1 keeps the activations in floats, and 4 rounds them to 8 bits.
    """

    def __init__(self, codes: Tensor, scales: Tensor, accuracy_level: int) -> None:
        self._onnx = importlib.import_module("onnx")
        self._runtime = importlib.import_module("onnxruntime")
        even, odd = (codes + 8).byte().view(len(codes), -1, 16, 2).unbind(-1)
        self._arrays = (even | odd << 4).numpy(), scales.float().flatten().numpy()
        self._attributes = {"N": codes.shape[0], "K": codes.shape[1], "bits": 4, "block_size": 32}
        self._attributes["accuracy_level"] = accuracy_level

    def bind(self, inputs: list[Tensor]) -> Callable[[], Tensor]:
        """Multiplies each of `inputs` by a copy, all in one graph, and gives the last result."""
        onnx, helper = self._onnx, self._onnx.helper
        nodes, sources, results = [], [], []
        constants: list[object] = []
        for number, x in enumerate(inputs):
            source, result, *names = (f"{name}{number}" for name in ("x", "y", "codes", "scales"))
            nodes.append(
                helper.make_node(
                    "MatMulNBits",
                    [source, *names],
                    [result],
                    domain="com.microsoft",
                    **self._attributes,
                )
            )
            sources.append(helper.make_tensor_value_info(source, onnx.TensorProto.FLOAT, x.shape))
            results.append(helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, None))
            constants += map(onnx.numpy_helper.from_array, self._arrays, names)
        model = helper.make_model(
            helper.make_graph(nodes, "products", sources, results, constants),
            opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
            ir_version=10,
        )

        options = self._runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Its threads would otherwise go on spinning while the next peer is timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = self._runtime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        feeds = {source.name: x.numpy() for source, x in zip(sources, inputs, strict=True)}
        return lambda: torch.from_numpy(session.run(None, feeds)[-1])
