"""Writes the page's HTML, with its styles and scripts inside it."""

from __future__ import annotations

import importlib.util
import io
import secrets
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

PAGE = Path(__file__).parent / "page"


def plotly_file() -> Path:
    """Returns Plotly's script, without importing its package, which takes longer than all the rest."""
    package = importlib.util.find_spec("plotly")
    assert package and package.origin
    return Path(package.origin).parent / "package_data" / "plotly.min.js"


def _plotly_pieces() -> Iterator[str]:
    with plotly_file().open(encoding="utf-8") as file:
        while piece := file.read(io.DEFAULT_BUFFER_SIZE):
            yield piece


@cache
def _modules() -> dict[str, str]:
    """Returns the import map. A file on disk may not import other files, so each module is a data URL."""
    modules = {}
    for file in sorted(PAGE.rglob("*.js")):
        name = file.relative_to(PAGE).as_posix()
        source = f"{file.read_text('utf-8')}//# sourceURL={name}"
        modules[name] = "data:text/javascript;charset=utf-8," + quote(source, safe=" (){}[],;:=.")
    return modules


@cache
def _template() -> jinja2.Template:
    jinja = jinja2.Environment(loader=jinja2.FileSystemLoader(PAGE), autoescape=True, trim_blocks=True, optimized=False)
    jinja.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return jinja.get_template("index.html")


def render_page(settings: dict[str, Any]) -> bytes:
    """Returns the page in UTF-8.

    Args:
        settings: What `lib/source.js` describes. With `feeds` among them, the page is a report, and needs no server.
    """
    facts = {
        "settings": settings,
        "modules": _modules(),
        "nonce": secrets.token_hex(16),
        "plotly": _plotly_pieces() if "feeds" in settings else None,
    }
    page = io.BytesIO()  # as one string, the page would take up to four bytes for each character
    _template().stream(facts).dump(page, "utf-8", errors="replace")
    return page.getvalue()
