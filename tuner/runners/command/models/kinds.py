"""What a file's name says of it: whether it is a log, a description of a model, or likely the model itself."""

from __future__ import annotations

import re

SKIPPED_FOLDERS = ("__pycache__", ".git", ".cache", "mlruns", "mlartifacts")
BLOCK_BYTES = 4096  # below this, sizes tell nothing

_TEMPORARY = re.compile(r"(\.(tmp|temp|part|partial|lock|pid|swp)|~|(^|/)\.(nfs|tuner-)[^/]*)$")
_LOG = re.compile(
    r"\.(log|out|err|csv|tsv|jsonl|ndjson|png|jpe?g|gif|svg|pdf|html|mp4|wav|db|sqlite3?|xlsx|parquet)$|tfevents"
    r"|(^|[/_.-])(logs?|stdout|stderr)([_.-][^/]*)?(?<=\.txt)$|(^|/)(log|stdout|stderr)$"
)
_DESCRIPTION = re.compile(
    r"(metric|score|result|histor|stats|progress|status|summary|report|loss|acc|eval|predict|config|cfg|args|hparam"
    r"|opts?\b|setting|vocab|token|label|readme|command|meta)[^/]*\.(json|ya?ml|toml|txt|md|ini)$"
    r"|(metrics|histor|stats|losses|results|predictions|preds|vocab)[^/]*\.(pkl|pickle|np[yz])$|\.(py|sh)$"
)
_BY_PRODUCT = re.compile(
    r"(^|/)(?![^/]*(model|best|ckpt|checkpoint|weight))([^/]*[_-])?"
    r"(history|metrics|stats|results|scores|loss(es)?|accs?|accuracy|accuracies|rewards|curves?|confusion(_matrix)?"
    r"|predictions|preds|probs|logits|oof|samples|features|cache|labels|classes"
    r"|scaler|label_encoder|tokenizer|config|args)\.(pkl|pickle|joblib|np[yz]|pth?|mat)$"
)
_TABLE_OF_WEIGHTS = re.compile(
    r"(^|/)((best|last|final)[_-])?(weights|theta|coef(s|ficients)?|centroids|q_?table)[_-]?\d*\.(csv|tsv)$"
)
_MODEL = re.compile(
    r"\.(pt|pth|ckpt|safetensors|h5|hdf5|keras|onnx|joblib|msgpack|gguf|cbm|ubj)(\.tar)?$"
    r"|model|ckpt|checkpoint|weight|param|snapshot|state|policy|agent|net(work)?\b|best|last|latest|final|epoch"
    r"|theta|coef|centroid|q_?table"
)
_TEXT = re.compile(r"\.(json|ya?ml|toml|txt|md)$")
_DATA = re.compile(r"(^|/)(\.?data|datasets?|downloads?|cache)/")
_NUMBER = re.compile(r"\d+(\.\d+)?(e-?\d+)?")


def is_temporary(name: str) -> bool:
    """Returns whether the file is on its way to another name, or is only there while the script runs."""
    return _TEMPORARY.search(name.lower()) is not None


def is_log(name: str) -> bool:
    """Returns whether the file records the training, as logs, tables of scores and plots do."""
    return _LOG.search(name.lower()) is not None and _TABLE_OF_WEIGHTS.search(name.lower()) is None


def is_description(name: str) -> bool:
    """Returns whether the file may go with a model but is none, as a config or a vocabulary."""
    return any(pattern.search(name.lower()) for pattern in (_DESCRIPTION, _BY_PRODUCT))


def is_named_as_model(name: str) -> bool:
    """Returns whether the file has a model's ending, or a word such as `checkpoint` in its path."""
    return _MODEL.search(name.lower()) is not None


def is_note(name: str, size: int) -> bool:
    """Returns whether the file is an empty marker or a short text, which nothing shows to be a model."""
    is_short_text = size < BLOCK_BYTES and _TEXT.search(name.lower()) is not None
    return (is_short_text or not size) and not is_named_as_model(name)


def is_named_as_best(name: str) -> bool:
    """Returns whether the script calls the file its best."""
    return "best" in name.lower()


def is_in_data_folder(name: str) -> bool:
    """Returns whether the file lies where scripts put their downloads."""
    return _DATA.search(name.lower()) is not None


def family_of(name: str) -> str:
    """Returns what the names of a file's successive saves have in common, as `epoch-#.pt`."""
    return _NUMBER.sub("#", name)
