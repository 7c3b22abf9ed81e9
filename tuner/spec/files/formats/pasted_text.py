"""Recognises syntax errors that come from copying a config out of a web page or a chat."""

from __future__ import annotations


def pasted_text_fix(text: str, line_number: int) -> str | None:
    """Returns advice if the line of a syntax error shows that it was pasted, or else None. Lines count from 1."""
    lines = ["", *text.splitlines(), "", ""]  # padded, since the error may be before or after all text
    line = lines[line_number]
    if line.startswith("```"):
        return "This line is a Markdown code fence: remove it."
    if "\N{NO-BREAK SPACE}" in lines[line_number - 1] + line:
        return "There is a no-break space on this line or the one before: type an ordinary space there."
    if "\N{LEFT DOUBLE QUOTATION MARK}" in line:
        return "This line has curly quotes: type straight ones."
    return None
