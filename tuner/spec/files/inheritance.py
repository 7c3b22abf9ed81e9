"""Finds keys with which other tools include one config in another. tuner does not follow them, so it warns."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tuner.record.values import KeyPath, walk

# As in detectron2, mmengine, Swin and many home-made loaders, which differ in case and in underscores.
_INCLUDE_KEY = re.compile(
    r"[_$]*(bases?|(base|parent|default)_?(config|cfg)s?|defaults?|extends?|imports?|includes?|inherits?(_from)?|parent)_*",
    re.IGNORECASE,
)
_CONFIG_FILE = re.compile(r"[^\0\n]+\.(ya?ml|json|toml|py)")
_HYDRA_MESSAGE = (
    "Hydra's defaults list is not followed, so the configs that it names are missing from the base. "
    "Write the composed config with `python your_app.py --cfg job > composed.yaml`, and use that as the base."
)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def _hydra_files(defaults: Any) -> Iterator[str]:
    """Yields the files that a Hydra defaults list adds to the config."""
    if not isinstance(defaults, list):
        return
    for entry in defaults:
        if isinstance(entry, str) and entry != "_self_":
            yield entry.removesuffix(".yaml") + ".yaml"
        elif isinstance(entry, dict):
            for group, option in entry.items():
                if option is not None and "hydra/" not in str(group):
                    yield f"{group}/{option}.yaml"


def _included_files(key: Any, value: Any) -> list[str]:
    if not _INCLUDE_KEY.fullmatch(str(key)):
        return []
    return [item for item in _as_list(value) if isinstance(item, str) and _CONFIG_FILE.fullmatch(item)]


def inheritance_warnings(config: dict[Any, Any], folder: Path, files_read: set[Path]) -> Iterator[tuple[KeyPath, str]]:
    """Yields the path and a warning for each key that includes files which are not part of the base.

    Args:
        config: One part of the base.
        folder: The folder that its paths are relative to.
        files_read: The resolved paths of the earlier parts. Including one of those needs no warning.
    """

    def is_missing(name: str) -> bool:
        return "\0" in name or (folder / name).resolve() not in files_read

    for path, value in walk(config):
        if missing := list(filter(is_missing, _included_files(path[-1], value))):
            yield (
                path,
                f"this key is not followed, so what {', '.join(missing)} holds is missing from the base. "
                f"List the files in order, like `base: [{missing[0]}, THIS_FILE]`, "
                "or save the composed config with your own loader and use that.",
            )
        elif path == ("defaults",) and any(map(is_missing, _hydra_files(value))):
            yield path, _HYDRA_MESSAGE
