"""What is secret: by the name of its key, by its place in a URI, by its shape, or by the file that holds it."""

from __future__ import annotations

import re
import stat
import string
from collections.abc import Iterator
from enum import Enum
from functools import lru_cache
from itertools import islice
from pathlib import Path, PurePath
from typing import NamedTuple

MAX_KEYS = 100  # in a key file, or in a folder of them

# Names, which are matched as lower-case words with a space before each.
_OWNERS = (
    "api|access|secret|private|auth|oauth|bearer|refresh|license|encryption|signing|ssh|bot|db|database|mysql|redis"
    "|smtp|hf|hub|hugging ?face|wandb|comet|neptune|mlflow|kaggle|openai|anthropic|github|gh|gitlab|slack|telegram"
    "|aws|azure|gcp"
)
_ALWAYS_SECRET = re.compile(
    r"(passwords?|passwd|passphrase|secrets?|credentials?|apikey|authorization|webhook( url)?|access key id"
    rf"| ({_OWNERS}) (keys?|token|pass|pwd|pat))$"
)
_NEVER_SECRET = re.compile(
    r" (pad|padding|eos|bos|eot|eod|unk|sep|cls|class|mask|start|end|stop|special|image|video|audio|placeholder|per"
    r"|instance|trigger|prefix|suffix|first|next|last) (token|key)$"
    r"| (sort|label|metric|monitor|input|output|target|cache|group|primary|model|feature|dataset|task|env|obs|layer"
    r"|checkpoint|dict|batch|text|loss|partition|run|experiment) key$"
)
_NAME_OF_A_SECRET = re.compile(rf"(?! secret)( your)?( ({_OWNERS}))+ (key|token)( here)?")
_GROUP_OF_SECRETS = re.compile(r"(passwords|secrets|credentials| (api|access) (keys|tokens))$")

# Values.
_NO_SECRET = re.compile(
    r"(?i:|true|false|yes|no|on|off|none|null|auto|empty|dummy|not.needed|[~?*.]+|\d{1,3})"
    r"|([\w/]+[=:])?[+-]?(\d*\.\d+([eE][+-]?\d+)?|\d[eE][+-]?\d+)[A-Za-z]{,2}([%/|].*|\.)?"  # a score, like `acc=98.5%`
    r"|[\w~./-]+\.(jsonl?|ya?ml|toml|txt|pem|key|py|csv|parquet|np[yz]|pth?|png|jpg)|(~|\.*)/[a-z_./-]+"  # a path
    r"|.*(\$\{|<secret[:>]).*",
    re.DOTALL,
)
_PLAIN = re.compile(r"[A-Z]?[a-z]*|[\d.]*")
_IDENTIFIER = re.compile(r"[a-z_.]+|[A-Z_]+")
_TOKEN = re.compile(r"(?![\d.]+[a-z/]{,5}$)[\w.+/=~:-]{8,}")  # and no amount, like `12.345ms`
_RANDOM = re.compile(r"(?=.*(\d|[A-Z]{3}[a-z]|[a-z][A-Z]{3}))(?=.*[A-Za-z])")
_TOKEN_SHAPES = re.compile(
    r"hf_[A-Za-z\d]{20,}|gh[pousr]_[A-Za-z\d]{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}|wandb_v1_\w{20,}"
    r"|sk-(?=[\w-]*(?:[A-Z]|\d{3}|[a-z\d]{16}))[\w-]{20,}|xox[abprs]-[\w-]{10,}|A[KS]IA[A-Z\d]{16}|AIza[\w-]{35}"
    r"|pypi-Ag[\w-]{20,}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*|wandb login (?:--\w+ )?([A-Za-z\d]{20,})"
    r"|hooks\.slack\.com/services/([\w/]{20,})|Bearer ((?=[a-z]*[A-Z\d._-]\w)[\w.+/=~-]{8,})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=:,\\-]*?-----END [A-Z ]*PRIVATE KEY-----"
)
_KEY_CHARACTERS = string.ascii_letters + string.digits + "_-"
_KEY_CUES = ("key", "token", "secret", "pass", "pwd")  # far quicker to look for than the pattern, and seldom there
_ASSIGNMENT = re.compile(
    r"""(?:key|token|secret|pass(?:word|wd|phrase)?|pwd|key_id) (?:_?\d)?
        (?P<sign> (?:\\?["']\]?)? (?:\ *:\ *str)? \ *[:=]\ * | ["'],\ *(?=["']) | \ + )
        (?: \\?(?P<quote>["']) (?P<quoted>[^\s"']*[^\s"'\\]) \\?(?P=quote)
          | (?P<bare>[^\s"'`\\,;&()\[\]{}<>*!|$%=-][^\s"'`\\,;&()\[\]{}]*+) (?![(\[]) )""",
    re.VERBOSE | re.IGNORECASE,
)
_PASSWORD = re.compile(  # which, unlike a token, may hold spaces and any punctuation
    r"""pass(?:word|wd|phrase)["']?\ *[:=]\ *
        (?P<quote>["']) (?P<value>\w(?:\\.|(?!(?P=quote))[^\\\n])*+) (?P=quote)""",
    re.VERBOSE | re.IGNORECASE,
)
_PASSWORD_LINE = re.compile(r"(?im)^ *[\w.]*pass(?:word|wd|phrase) *[:=] *(?P<value>\w.*?) *(?: #.*)?\r?$")

# People paste secrets into URIs without encoding them, so one may hold `/`, `@`, `?` or anything else. Whatever lies
# between `KEY:` and the last `@` therefore counts.
URI_CREDENTIALS = re.compile(
    r"""(?<=://)
        (?! (?: (?<=hdfs://) | (?<=http://) | (?<=https://) ) [^/@:\s]*:\d+ (?:[/?\s'"]|$) )  # not HOST:PORT
        (?: [^/@:?\s]*:.* | [^/?\s]* ) @""",
    re.VERBOSE | re.DOTALL,
)
URI_OPTION = re.compile(r"(?i)(?<=[?&])([\w-]*(?:secret|password|token|key|sig)[\w-]*=)([^&]+)")
ENDPOINT_CREDENTIALS = re.compile(r"(?<=endpoint_override=)[^&/]*@")
_URI_IN_TEXT = re.compile(r"""://[^\s"'`]+""")

# Variables that tune a library or name a project.
_SETTING = re.compile(
    r"(OMP_|MKL_|NCCL_|GLOO_|CUDA_|PYTHON|PYTORCH_|TORCH|PIP_|LD_|LC_)\w*|WANDB_(PROJECT|ENTITY|MODE)|TUNER_DEVICE|PATH"
)
_PUBLIC_NAME = re.compile(
    r" (name|model|arch|backbone|dataset|task|metric|tags?|project|group|experiment|mode|type|dtype|device|backend"
    r"|version|revision|commit|sha|hash|checksum|region|split|dir|path|(model|run|env|task) id)$"
)
_KEY_FILE = re.compile(
    r"\.env(\..+)?|.+\.(env|pem|key|p12|pfx|ppk|token|secret)|[._]?netrc|\.comet\.config|\.pypirc|\.git-credentials|\.pgpass"
    r"|id_(rsa|dsa|ed25519|ecdsa).*|kubeconfig|(kaggle|auth)\.json|key(\.txt|\.json)?|service[-_]account.*\.json"
    r"|.*credentials.*|secrets?(\..+)?|secrets.+|client_secret.*|token(\..+)?"
)


class Syntax(Enum):
    """What a value without quotes is, after `key =` or `key:`."""

    CONFIG = "a value"
    CODE = "an expression"
    TEXT = "either, or prose"


class Span(NamedTuple):
    """The place of a secret in a text, and its key if it has one."""

    start: int
    end: int
    key: str = ""


@lru_cache(maxsize=4096)
def _words(key: str) -> str:
    return "".join(f" {word.lower()}" for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key))


def looks_random(value: str) -> bool:
    """Returns whether a value looks as if a machine has made it up."""
    return any(_RANDOM.match(run) for run in re.findall(r"[A-Za-z\d]{12,}", value[:1000]))


def is_distinctive(value: str) -> bool:
    """Returns whether a secret can be searched for in any text. A short word or number would garble what is none."""
    return len(value) >= (9 if _PLAIN.fullmatch(value) else 6)


def pattern_in_saved_file(value: str) -> str:
    """Returns what finds a secret in a model's files. A word or a number may also be in a vocabulary or a weight."""
    if not _PLAIN.fullmatch(value) or len(value) > 15:
        return re.escape(value)
    return rf'(?<=[^\w.#▁\n]){re.escape(value)}(?!\w|":)|^{re.escape(value)}$'


def is_secret(key: str, value: str) -> bool:
    """Returns whether the whole value of a key is secret.

    `token` and `key` mean other things in machine learning too, so for those the value has to look the part.
    """
    words = _words(key)
    is_always = _ALWAYS_SECRET.search(words) is not None
    if not is_always and (not words.endswith(("token", "key", " auth")) or _NEVER_SECRET.search(words)):
        return False
    is_count = words.startswith((" num ", " n ", " max ", " min ")) and value.isdigit()
    is_stand_in = re.fullmatch(r"[A-Za-z_-]{,40}", value) and _NAME_OF_A_SECRET.fullmatch(_words(value))
    if is_count or is_stand_in or _NO_SECRET.fullmatch(value):
        return False
    if is_always or not _TOKEN.fullmatch(value):
        return is_always
    if words.endswith("token"):
        return is_distinctive(value) and (words == " token" or not re.fullmatch(r"[a-z_]+", value))
    return looks_random(value)


def is_group_of_secrets(key: str) -> bool:
    """Returns whether every value in a mapping under this key is secret."""
    return _GROUP_OF_SECRETS.search(_words(key)) is not None


def is_setting(variable: str) -> bool:
    """Returns whether an environment variable is known to hold a setting of a library."""
    return _SETTING.fullmatch(variable) is not None


def may_be_secret_variable(name: str, value: str) -> bool:
    """Returns whether a variable that a search passes on counts as secret, although its name does not say so."""
    is_location = value.startswith(("/", "~", "./", "../")) or "://" in value
    is_word = re.fullmatch(r"[A-Z]?[a-z]{,15}|[\d.,]*", value)
    is_model_id = re.fullmatch(r"[\w.-]+(/[\w.-]+)+", value) and not looks_random(value)
    is_public = is_setting(name) or _PUBLIC_NAME.search(_words(name)) or _NO_SECRET.fullmatch(value)
    return is_distinctive(value) and not (is_location or is_word or is_model_id or is_public)


def is_key_file(file: PurePath) -> bool:
    """Returns whether a file's name says that it holds nothing but secrets."""
    if file.suffix == ".py":
        return file.stem in ("secret", "secrets")
    if _KEY_FILE.fullmatch(file.name):
        return True
    words = _words(file.stem)
    has_secret_name = _ALWAYS_SECRET.search(words) or (words.endswith(" token") and not _NEVER_SECRET.search(words))
    return bool(has_secret_name) and file.suffix in ("", ".txt", ".json", ".yaml", ".yml", ".toml", ".ini")


def is_key_folder(folder: Path) -> bool:
    """Returns whether a folder holds key files. One of the same name may be a package, or a data set."""
    if not is_key_file(folder):
        return False
    entries = list(islice(folder.glob("*"), MAX_KEYS + 1))
    is_package = folder.name != "secrets" and any(entry.suffix == ".py" for entry in entries)
    return len(entries) <= MAX_KEYS and not is_package


def holds_only_a_key(file: Path) -> bool:
    """Returns whether a file of any name is one random word that only its owner may read."""
    status = file.stat()
    is_readable = status.st_mode & (stat.S_IRGRP | stat.S_IROTH)
    if is_readable or status.st_size > 1000 or _PUBLIC_NAME.search(_words(file.stem)):
        return False
    text = file.read_text(errors="replace").strip()
    return _TOKEN.fullmatch(text) is not None and looks_random(text)


def secrets_in_key_file(name: str, text: str) -> dict[str, str]:
    """Returns the secrets that a key file holds, each by its key or else by its number."""
    if "\0" in text:  # such as the pictures in a folder called `secret`
        return {}
    secrets: dict[str, str] = {}
    for index, span in enumerate(spans_in(text, Syntax.CONFIG)):
        secrets[span.key if span.key and span.key not in secrets else f"key{index}"] = text[span.start : span.end]
    if "env" in name.split("."):  # which holds settings too
        return secrets
    unnamed = re.findall(r'(?:\bpassword +|"key": *")([^\s"]+)', text)  # as in .netrc and kaggle.json
    random_words = list(filter(looks_random, re.findall(r"[\w.+/~-]+", text)))
    if _TOKEN.fullmatch(text.strip()):
        unnamed.append(text.strip())
    elif len(random_words) <= MAX_KEYS:  # more are the ids of a data set, as in `trials.key`
        unnamed += random_words
    return {str(index): value for index, value in enumerate(unnamed)} | secrets


def _spans_in_uri(text: str, start: int, end: int) -> Iterator[Span]:
    for pattern in (URI_CREDENTIALS, ENDPOINT_CREDENTIALS):
        if found := pattern.search(text, start, end):
            user, colon, password = found[0][:-1].partition(":")
            if not colon:
                if looks_random(user):  # a token, and not `git@`
                    yield Span(found.start(), found.end() - 1)
            elif password and "<secret" not in found[0] and not password.startswith(("$", "{", "%s")):
                is_template = "{" in user
                yield Span(found.start() + (len(user) + 1 if is_template else 0), found.end() - 1)
    for found in URI_OPTION.finditer(text, start, end):
        words = _words(found[1])
        is_cued = words.endswith(("token", " key", " sig", "signature")) and not _NEVER_SECRET.search(words)
        is_value = is_secret(found[1], found[2]) or (is_cued and not _NO_SECRET.fullmatch(found[2]))
        if is_value and not found[2].startswith(("$", "{")):
            yield Span(*found.span(2))


def _assigned_span(text: str, found: re.Match[str], syntax: Syntax) -> Span | None:
    before = text[max(0, found.start() - 60) : found.start("sign")]
    key = before[len(before.rstrip(_KEY_CHARACTERS)) :]
    if not set(found["sign"]) & set(":=") and not key.startswith("--"):
        return None
    group = "quoted" if found["quote"] else "bare"
    value = found[group]
    if value.startswith(("-", "{", "$")) or not is_secret(key, value):
        return None
    if group == "quoted":
        is_value = bool(_ALWAYS_SECRET.search(_words(key))) or not _IDENTIFIER.fullmatch(value)
    elif syntax is Syntax.TEXT:
        is_value = is_distinctive(value) and not _IDENTIFIER.fullmatch(value)
    else:
        is_value = syntax is Syntax.CONFIG
    return Span(*found.span(group), key.lstrip("-")) if is_value else None


def spans_in(text: str, syntax: Syntax = Syntax.TEXT) -> Iterator[Span]:
    """Yields the secrets that a text gives away by itself. They may overlap."""
    lowered = text.lower()
    if any(cue in lowered for cue in _KEY_CUES):
        yield from filter(None, (_assigned_span(text, found, syntax) for found in _ASSIGNMENT.finditer(text)))
    if "pass" in lowered:
        for pattern in (_PASSWORD, _PASSWORD_LINE) if syntax is Syntax.CONFIG else (_PASSWORD,):
            passwords = (found for found in pattern.finditer(text) if is_secret("password", found["value"]))
            yield from (Span(*found.span("value"), "password") for found in passwords if not found["value"].isalnum())
    for found in _TOKEN_SHAPES.finditer(text):
        if not text[found.start() - 1 : found.start()].isalnum():
            yield Span(*found.span(found.lastindex or 0))
    for found in _URI_IN_TEXT.finditer(text):
        yield from _spans_in_uri(text, *found.span())


def spans_in_value(value: str) -> Iterator[Span]:
    """Yields the secrets within one value of a config. If it is a URI, its password may hold spaces and quotes."""
    yield from spans_in(value)
    if re.match(r"[\w+.-]+://[^/@\s]*:", value):
        yield from _spans_in_uri(value, 0, len(value))


def gives_values_to_variables(content: bytes) -> bool:
    """Returns whether a file is a search file with values under `environment.variables`, or a script that sets those.

    It goes by the text, so that backups and search files with a syntax error are recognised too.
    """
    content = content.replace(b"\0", b"")  # which leaves the ASCII of UTF-16 and UTF-32
    if b"variables" not in content:
        return False
    if re.search(rb"environment\.variables[\w.]*=|(?m:^\[environment\.variables\])", content):
        return True
    is_toml = re.search(rb"(?m)^\[environment\]", content) is not None
    keys = (rb"environment", rb"variables", rb"task|objective|search|loop")
    is_search_file = is_toml or all(re.search(rb"""\b(?:%s)["']?\s*:""" % key, content) for key in keys)
    return is_search_file and not _lists_only_names(content.decode("utf-8-sig", "ignore"), is_toml=is_toml)


def _lists_only_names(text: str, *, is_toml: bool) -> bool:
    import tomllib  # these two here, since the relay starts without any package

    import yaml

    try:
        data = tomllib.loads(text) if is_toml else yaml.safe_load(text)
        variables = data["environment"]["variables"]
    except (yaml.YAMLError, LookupError, TypeError, ValueError, RecursionError):
        return False
    return isinstance(variables, list) and all(isinstance(name, str) and name.isidentifier() for name in variables)
