"""ONNX export."""

import json
import logging
import warnings
from pathlib import Path

import torch

from ..files import replacing
from .classifier import Classifier

OPSET = 20


def export_onnx(model: Classifier, path: Path, resize_rule: str) -> None:
    """One file, from float32 N×C×H×W in [0, 1] to logits, with a free N."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            model,
            (torch.zeros(2, *model.input_shape),),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the machine that exported
    metadata = {
        "classes": json.dumps(model.classes),
        "input_shape": json.dumps(model.input_shape),
        "threshold": json.dumps(model.threshold),
        "resize": resize_rule,
        "ranges": json.dumps(model.ranges),
    }
    program.model.metadata_props.update(metadata)
    with replacing(path) as draft:
        draft.write_bytes(program.model_proto.SerializeToString())
