"""Lets the worker hear a script that knows nothing of tuner.

Python imports this file as it starts, because its folder comes first on a command's PYTHONPATH. It imports no library
itself, and hooks into each one when the script imports it.
"""

from __future__ import annotations

import os
import sys

from tuner_connection import REPORT, send
from tuner_hooks.in_step import note_termination, wait_after_lines
from tuner_hooks.ranks import divert_other_ranks

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    from typing import Any

# The file in `tuner_hooks` and the function that is given each module. It runs before the module's package has
# re-exported any of its names, so every way to import them gives the hooked ones.
HOOKS = {
    "argparse": ("argparse_values", "hook_argparse"),
    "click.core": ("click_values", "hook_click"),
    "typer._click.core": ("click_values", "hook_click"),
    "hydra.core.utils": ("hydra_main", "hook_run_job"),
    "lightning.pytorch.trainer.trainer": ("lightning_metrics", "hook_trainer"),
    "pytorch_lightning.trainer.trainer": ("lightning_metrics", "hook_trainer"),
    "mlflow.store.artifact.mlflow_artifacts_repo": ("mlflow_store", "hook_module"),
    "mlflow.store.model_registry.file_store": ("mlflow_store", "hook_module"),
    "mlflow.store.tracking.file_store": ("mlflow_store", "hook_module"),
    "mlflow.tracking._model_registry.utils": ("mlflow_store", "hook_module"),
    "mlflow.tracking._tracking_service.utils": ("mlflow_store", "hook_module"),
    "mlflow.tracking.client": ("mlflow_tracking", "hook_client"),
    "mlflow.tracking.fluent": ("mlflow_tracking", "hook_fluent"),
    "torch.cuda": ("gpu_usage", "hook_cuda"),
    "torch.distributed.distributed_c10d": ("ranks", "hook_process_group"),
    "torch.nn.modules.module": ("torch_weights", "hook_module"),
    "torch.serialization": ("torch_weights", "hook_save"),
    "tensorboard.summary.writer.event_file_writer": ("wandb_metrics", "hook_writer"),
    "tensorboardX.event_file_writer": ("wandb_metrics", "hook_writer"),
    "wandb": ("wandb_sweep", "hook_wandb"),
}


class _ImportWatcher:
    """An entry of `sys.meta_path` that notices when tuner or a module in `HOOKS` is imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == "tuner":
            send(REPORT)
        if name not in HOOKS:
            return None
        from importlib import import_module

        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later_finders if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_hook(module: Any) -> None:
            execute(module)
            if module.__name__ == name:  # the modules of a zip file share their loader
                file, function = HOOKS[name]
                getattr(import_module(f"tuner_hooks.{file}"), function)(module)

        spec.loader.exec_module = execute_and_hook
        return spec


def _import_hidden_sitecustomize() -> None:
    """Imports the `sitecustomize` that this one hides, if the user or the system has one."""
    own_folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != own_folder]
    own_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own_module)


divert_other_ranks()
wait_after_lines()
note_termination()
sys.meta_path.insert(0, _ImportWatcher())
_import_hidden_sitecustomize()
