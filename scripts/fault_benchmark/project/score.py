"""Prints, as JSON, the loss of the model in each export under a folder, or why it cannot be loaded. It has no tuner."""

import json
import sys
from pathlib import Path

from problem import loss_of
from script import load


def weights_in(export: Path) -> list[float] | None:
    if file := next(export.rglob("model-*.json"), None):
        return load(file.parent)[0]
    if file := next(export.rglob("*.safetensors"), None):
        from safetensors.numpy import load_file

        (weights,) = load_file(file).values()
        return weights.tolist()
    if file := next(export.rglob("*.ckpt"), None):
        import torch

        return torch.load(file)["state_dict"]["model.weight"].tolist()
    return None


if __name__ == "__main__":
    scores: dict[str, float | str] = {}
    for export in sorted(Path(sys.argv[1]).iterdir()):
        try:
            if weights := weights_in(export):
                scores[export.name] = loss_of(weights)
        except Exception as error:
            scores[export.name] = f"{type(error).__name__}: {error}"
    print(json.dumps(scores))
