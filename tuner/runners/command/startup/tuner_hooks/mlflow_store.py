"""Decides which MLflow store a trial's code writes to, and reads what the trial's own store lacks from the real one.

A server that the code names is used if it answers, unless the follower keeps MLflow up to date. Anything else is
replaced by the trial's store: a server that is down would fail the trial, and trials would share a local store.

A worker hooks a function with this file too. So the hooks read the environment at each call, and are idle without it.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urlsplit

from .wrapping import by_name, wrap

STORE_VARIABLE = "TUNER_MLFLOW_STORE"  # the trial's store. It is unset if the user has chosen one
TRACKED_VARIABLE = "TUNER_MLFLOW_TRACKED"  # set under `tracking.mlflow`, to the store of code that names none
ANSWER_SECONDS = 5
TRACKING, REGISTRY = "tracking", "registry"
_STAND_IN = "tuner experiment "  # and an id: the name of an experiment that the code knows by its id on the server

_is_redirected = ContextVar("is_redirected", default=True)
_named: dict[tuple[str, str], str] = {}  # the URI that the code has named last, by the trial's store and its use


def _trial_store() -> str | None:
    return os.environ.get(STORE_VARIABLE) if _is_redirected.get() else None


def _local_path(uri: str) -> str | None:
    """Returns the path of a store that is a file or a folder."""
    parts = urlsplit(uri)
    if parts.scheme == "sqlite":
        return parts.path[1:]
    return unquote(parts.path) if parts.scheme in ("", "file") and uri not in ("databricks", "databricks-uc") else None


@functools.lru_cache(maxsize=None)  # noqa: UP033  (`cache` needs Python 3.9)
def _answers(uri: str, store: str) -> bool:
    """Returns whether a server is up, once for each trial's store. MLflow itself takes minutes to give up."""
    import requests

    if not uri.startswith("http"):
        return True
    try:
        status = requests.get(f"{uri.rstrip('/')}/health", timeout=ANSWER_SECONDS).status_code
        if status < HTTPStatus.INTERNAL_SERVER_ERROR:
            return True
    except requests.exceptions.SSLError:
        return True  # MLflow may have certificates of its own
    except requests.RequestException:
        pass
    print("The MLflow server does not answer, so tuner gives this trial only a store in its folder.", file=sys.stderr)
    return False


def _redirect(use: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    uri, store = original(*args, **kwargs), _trial_store()
    if not store or uri == store:
        return uri
    _named[store, use] = uri = str(uri)
    is_kept = TRACKED_VARIABLE not in os.environ and _local_path(uri) is None and _answers(uri, store)
    return uri if is_kept else store


def _real_uri(use: str) -> str | None:
    """Returns the store that the code would read without tuner, if it can be read."""
    store = _trial_store()
    if not store:
        return None
    uri = _named.get((store, use)) or _named.get((store, TRACKING)) or os.environ.get(TRACKED_VARIABLE)
    if not uri:
        return None
    path = _local_path(uri)
    return uri if (_answers(uri, store) if path is None else os.path.exists(path)) else None


@contextmanager
def _real_store(use: str) -> Iterator[Any]:
    """Yields the real store or None, and turns the hooks off meanwhile."""
    from mlflow.tracking._model_registry import utils as registry
    from mlflow.tracking._tracking_service import utils as tracking

    uri = _real_uri(use)
    token = _is_redirected.set(False)
    try:
        yield uri and (tracking if use == TRACKING else registry)._get_store(uri)
    finally:
        _is_redirected.reset(token)


def _read(use: str, original: Callable[..., Any], store: Any, *args: Any, **kwargs: Any) -> Any:
    """Reads something from the trial's store, or from the real one if that has nothing."""
    from mlflow.exceptions import MlflowException

    name = original.__name__
    try:
        found = original(store, *args, **kwargs)
    except MlflowException:
        with _real_store(use) as real:
            if not real:
                raise
            return getattr(real, name)(*args, **kwargs)
    if found or not name.startswith("search"):
        return found
    with _real_store(use) as real:
        if not real:
            return found
        options = by_name(getattr(real, name), args, kwargs)
        if "experiment_ids" in options:
            options["experiment_ids"] = _real_ids(store, real, options["experiment_ids"])
        return getattr(real, name)(**options) if options.get("experiment_ids", True) else found


def _real_ids(store: Any, real: Any, ids: list[str]) -> list[str]:
    """Returns the ids that experiments have in the real store, without those that it lacks."""
    names = {key: store.get_experiment(key).name for key in map(str, ids) if store._has_experiment(key)}
    names = {key: name for key, name in names.items() if not name.startswith(_STAND_IN)}
    found = filter(None, map(real.get_experiment_by_name, names.values()))
    return [key for key in map(str, ids) if key not in names] + [experiment.experiment_id for experiment in found]


def _search_runs(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Searches both stores as one."""
    from mlflow.store.entities import PagedList
    from mlflow.store.tracking import SEARCH_MAX_RESULTS_DEFAULT, SEARCH_MAX_RESULTS_THRESHOLD
    from mlflow.utils.search_utils import SearchUtils

    with _real_store(TRACKING) as real:
        if not real:
            return original(*args, **kwargs)
        options = by_name(original, args, kwargs)
        store, token = options.pop("self"), options.pop("page_token", None)
        size = options.get("max_results") or SEARCH_MAX_RESULTS_DEFAULT
        needed = SearchUtils.parse_start_offset_from_page_token(token) + size + 1  # one more shows that a page follows
        options["max_results"] = min(needed, SEARCH_MAX_RESULTS_THRESHOLD)
        ids = options.pop("experiment_ids")
        runs = list(original(store, [key for key in map(str, ids) if store._has_experiment(key)], **options))
        real_ids = _real_ids(store, real, ids)
        if real_ids:
            runs += real.search_runs(real_ids, **options)
    return PagedList(*SearchUtils.paginate(SearchUtils.sort(runs, options.get("order_by")), token, size))


def _get_experiment(original: Callable[..., Any], store: Any, experiment_id: Any) -> Any:
    """Creates an experiment that the code knows by its id on the server, since the trial's store starts empty."""
    if _trial_store() and experiment_id is not None and not store._has_experiment(str(experiment_id)):
        store._create_experiment_with_id(f"{_STAND_IN}{experiment_id}", str(experiment_id), None, None)
    return original(store, experiment_id)


def _get_experiment_by_name(original: Callable[..., Any], client: Any, name: str) -> Any:
    """Creates an experiment that the code looks up by its name."""
    found = original(client, name)
    if found or not _trial_store() or _redirect(TRACKING, lambda: client.tracking_uri) != _trial_store():
        return found
    return client.get_experiment(client.create_experiment(name))


def _open_servers_artifacts(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Gives an `mlflow-artifacts:` URI its server, which only the real store can have named."""
    options = by_name(original, args, kwargs)
    uri = options.get("tracking_uri") in (None, _trial_store()) and _real_uri(TRACKING)
    if uri:
        options["tracking_uri"] = uri
    original(**options)


def _validate_param(original: Callable[..., Any], store: Any, param_path: str, *args: Any, **kwargs: Any) -> None:
    """Lets code that resumes its run log a secret again, which the worker has replaced meanwhile."""
    with open(param_path, "rb") as file:
        if b"<secret" not in file.read():
            original(store, param_path, *args, **kwargs)


def forget_stores() -> None:
    """Makes MLflow set its stores up anew. A trial that starts again has a new folder under the same path."""
    from mlflow.tracking._model_registry.registry import ModelRegistryStoreRegistry
    from mlflow.tracking._tracking_service.registry import TrackingStoreRegistry

    for registry in (TrackingStoreRegistry, ModelRegistryStoreRegistry):
        registry._get_store_with_resolved_uri.cache_clear()


_TRACKING_READS = ("get_run", "get_metric_history", "get_logged_model", "search_logged_models")
_REGISTRY_READS = (
    "get_registered_model",
    "get_latest_versions",
    "get_model_version",
    "get_model_version_by_alias",
    "get_model_version_download_uri",
    "search_registered_models",
    "search_model_versions",
)
# By module: the class, if any, and the wrapper of each function.
WRAPPERS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "mlflow.tracking._tracking_service.utils": (
        None,
        dict.fromkeys(("get_tracking_uri", "_resolve_tracking_uri"), functools.partial(_redirect, TRACKING)),
    ),
    "mlflow.tracking._model_registry.utils": (None, {"_resolve_registry_uri": functools.partial(_redirect, REGISTRY)}),
    "mlflow.tracking.client": ("MlflowClient", {"get_experiment_by_name": _get_experiment_by_name}),
    "mlflow.store.tracking.file_store": (
        "FileStore",
        {
            **dict.fromkeys(_TRACKING_READS, functools.partial(_read, TRACKING)),
            "search_runs": _search_runs,
            "get_experiment": _get_experiment,
            "_validate_new_param_value": _validate_param,
        },
    ),
    "mlflow.store.model_registry.file_store": (
        "FileStore",
        dict.fromkeys(_REGISTRY_READS, functools.partial(_read, REGISTRY)),
    ),
    "mlflow.store.artifact.mlflow_artifacts_repo": ("MlflowArtifactsRepository", {"__init__": _open_servers_artifacts}),
}


@functools.lru_cache(maxsize=None)  # noqa: UP033  (so that a worker hooks a module once)
def hook_module(module: Any) -> None:
    """Hooks into one of the modules of `WRAPPERS`."""
    class_name, wrappers = WRAPPERS[module.__name__]
    for name, wrapper in wrappers.items():
        wrap(getattr(module, class_name) if class_name else module, name, wrapper)
