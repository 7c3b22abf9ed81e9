"""Sorts what an evaluation returns into numbers, and files that are kept in the trial's folder."""

from __future__ import annotations

import json
import math
import re
import shutil
import sys
import wave
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tuner.errors import TaskError
from tuner.secrets.redaction import redact
from tuner.training.evaluation.metrics import Curve, is_torchmetric

_KIND_OF_SUFFIX = {".png": "image", ".jpg": "image", ".jpeg": "image", ".gif": "image", ".wav": "audio", ".txt": "text"}


def _array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        if values.dtype == torch.bfloat16:  # which NumPy lacks
            values = values.float()
        return np.asarray(values.numpy())
    return np.asarray(values)


def _as_grid(batch: np.ndarray) -> np.ndarray:
    """Lays a batch of pictures out as one nearly square picture, with a grey border around each."""
    columns = math.ceil(math.sqrt(len(batch)))
    blanks = -len(batch) % columns
    padded = np.pad(batch, ((0, blanks), (0, 0), (1, 1), (1, 1)), constant_values=64)
    rows = [np.concatenate(row, axis=2) for row in np.split(padded, len(padded) // columns)]
    return np.concatenate(rows, axis=1)


@dataclass(frozen=True)
class Image:
    """A picture for `Task.evaluate` to return, or for `Trial.log`. It is kept as a PNG file.

    Args:
        pixels: A tensor or array of values from 0 to 1, or of bytes. Its shape is (height, width),
            (channels, height, width), or (batch, channels, height, width), which is laid out as a grid.

    Example:
        >>> trial.log("samples", tuner.Image(self.generator(self.noise)))
    """

    pixels: Any

    def save(self, file: Path) -> None:
        """Writes the picture, in the format that the file's suffix names."""
        import PIL.Image

        pixels = _array(self.pixels)
        if pixels.ndim not in (2, 3, 4) or (pixels.ndim > 2 and pixels.shape[-3] not in (1, 3, 4)):
            raise TaskError(
                f"An Image needs the shape ([batch,] [1, 3 or 4 channels,] height, width), got {pixels.shape}."
            )
        if pixels.dtype != np.uint8:
            pixels = (np.nan_to_num(pixels).clip(0, 1) * 255).round().astype(np.uint8)
        if pixels.ndim == 4:
            pixels = _as_grid(pixels)
        if pixels.ndim == 3 and len(pixels) == 1:
            pixels = pixels[0]
        elif pixels.ndim == 3:
            pixels = pixels.transpose(1, 2, 0)
        PIL.Image.fromarray(pixels).save(file)


@dataclass(frozen=True)
class Audio:
    """A sound for `Task.evaluate` to return, or for `Trial.log`. It is kept as a WAV file.

    Args:
        samples: A tensor or array of values from -1 to 1, whose shape is (time,) or (channels, time).
        rate: The samples in one second.

    Example:
        >>> trial.log("speech", tuner.Audio(self.vocoder(spectrogram), rate=22_050))
    """

    samples: Any
    rate: int

    def save(self, file: Path) -> None:
        """Writes the sound as 16-bit WAV."""
        samples = np.atleast_2d(np.nan_to_num(_array(self.samples)).clip(-1, 1))
        with wave.open(str(file), "wb") as sound:
            sound.setparams((len(samples), 2, self.rate, 0, "NONE", ""))
            sound.writeframes((samples.T * 32767).round().astype("<i2").tobytes())


def as_number(value: Any) -> float | None:
    """Returns a number, or a tensor or array with one element, as a float. Anything else gives None."""
    if isinstance(value, torch.Tensor | np.ndarray) and math.prod(value.shape) == 1:
        return float(value.item())
    if isinstance(value, int | float | np.number | np.bool_):
        return float(value)
    return None


def flattened_results(results: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each result under a name like `valid/accuracy`. A torchmetrics object is computed and reset."""
    for name, value in results.items():
        if is_torchmetric(value):
            metric = value
            value = metric.compute()
            metric.reset()
        if isinstance(value, Mapping):
            yield from flattened_results(value, f"{prefix}{name}/")
        elif value is not None:
            yield f"{prefix}{name}", value


def is_recordable(value: Any) -> bool:
    """Returns whether a term of `loss` that is no number is a figure, a file, text or the like."""
    if isinstance(value, list | tuple):
        return all(
            isinstance(item, int | float | str) or (isinstance(item, list) and is_recordable(item)) for item in value
        )
    if isinstance(value, Mapping | Path | str | Audio | Curve | Image):
        return True
    return any(hasattr(value, method) for method in ("savefig", "getpixel", "write_html", "__array__"))


def _file_stem(name: str) -> str:
    safe = re.sub(r"[^\w-]+", "_", name)[:60]
    if safe == name:
        return name
    return f"{safe}-{zlib.crc32(name.encode(errors='replace')):08x}"


def save_media(name: str, value: Any, folder: Path, moment: str) -> tuple[str, Path]:
    """Writes a result that is no number into the folder, and returns its kind and its file.

    The file is named after the result and the `moment`, such as `step40`.
    """
    stem = f"{_file_stem(name)}-{moment}"

    def file(suffix: str) -> Path:
        return folder / f"{stem}{suffix}"

    if isinstance(value, Path):
        if not value.is_file():
            raise TaskError(f"{name!r} names {value}, which is no file. Write the file first, under trial.folder.")
        shutil.copyfile(value, file(value.suffix))
        return _KIND_OF_SUFFIX.get(value.suffix.lower(), "file"), file(value.suffix)
    if isinstance(value, str):
        file(".txt").write_text(redact(value), "utf-8", "replace")
        return "text", file(".txt")
    if isinstance(value, Audio):
        value.save(file(".wav"))
        return "audio", file(".wav")
    if isinstance(value, Curve):
        file(".json").write_text(json.dumps(asdict(value)))
        return "curve", file(".json")
    if hasattr(value, "savefig"):
        value.savefig(file(".png"), dpi=110, bbox_inches="tight")
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close(getattr(value, "figure", value))
        return "image", file(".png")
    if isinstance(value, Image) or hasattr(value, "getpixel"):
        value.save(file(".png"))
        return "image", file(".png")
    if hasattr(value, "write_html"):
        value.write_html(file(".html"))
        return "file", file(".html")
    try:
        np.save(file(".npy"), _array(value), allow_pickle=False)
    except (ValueError, TypeError):
        file(".npy").unlink(missing_ok=True)
        raise TaskError(
            f"{name!r} is a {type(value).__name__}, which cannot be recorded. "
            "Return a number, an array, text, a figure, a tuner.Image, a tuner.Audio or a Path."
        ) from None
    return "file", file(".npy")
