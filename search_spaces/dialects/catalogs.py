"""Short strings in twelve closely related languages.

They are the translations that ship in the Django package, the work of Django's translators, under Django's
BSD licence. They are read from the installed package and are not copied here.
"""

import gettext
import re
from collections import defaultdict
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

LANGUAGES = ["da", "nb", "nn", "sv", "cs", "sk", "dsb", "hsb", "id", "ms", "pt", "gl"]
SHORTEST = 20
_NOT_WORDS = re.compile(r"%\(\w+\)[a-z]|%[a-z]|\{\w*\}|<[^>]+>")


class Example(NamedTuple):
    text: str
    language: int
    message: str  # the English original, which all of its translations share


def load_examples() -> list[Example]:
    examples: dict[tuple[str, int], Example] = {}
    package = Path(str(files("django")))
    for language, code in enumerate(LANGUAGES):
        for catalog in sorted(package.glob(f"**/locale/{code}/LC_MESSAGES/*.mo")):
            with catalog.open("rb") as stream:
                translations = vars(gettext.GNUTranslations(stream))["_catalog"]
            for key, translation in translations.items():
                message = key if isinstance(key, str) else key[0]  # plural forms come as (message, form)
                text = " ".join(_NOT_WORDS.sub(" ", translation).split())
                if message and len(text) >= SHORTEST and translation != message:
                    examples.setdefault((text, language), Example(text, language, message))
    languages_of = defaultdict(set)
    for text, language in examples:
        languages_of[text].add(language)
    # A string that two languages share has no right answer.
    return [example for example in examples.values() if len(languages_of[example.text]) == 1]
