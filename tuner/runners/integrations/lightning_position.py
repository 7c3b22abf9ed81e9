"""Lets a Lightning `fit` be saved between any two batches, and go on from there as if it had never stopped.

Lightning has no hook between a validation and the next batch, and a resume of its own starts the epoch's data over.
So this wraps methods of the trainer's private loops, for the length of one `fit`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from tuner.runners.calls import resumer
from tuner.runners.integrations.plain_attributes import PlainAttributes
from tuner.runners.reports.metrics import numbers_among
from tuner.runners.resume.framework import FrameworkTraining
from tuner.runners.resume.generators import States, find_generators, global_generators, set_states, states_of


def _loaders_of(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


def _end_workers_with_each_pass(loop: Any) -> None:
    """A persistent worker's generators cannot be saved, while those of a new worker follow from the trainer's."""
    for loader in _loaders_of(loop):
        if isinstance(loader, DataLoader):
            vars(loader)["persistent_workers"] = False  # a DataLoader refuses a plain assignment


class FitPosition:
    """Where one `fit` stands: its place in the data, its random generators, and the module's plain attributes.

    Args:
        trainer: A trainer whose `fit` is starting.
        saved: What `state_dict` gave, if this `fit` resumes.
        on_rest: Called wherever the state is whole, with whether an epoch is under way.
        is_saved: Whether `state_dict` will be called.
    """

    def __init__(
        self, trainer: Any, saved: dict[str, Any] | None, on_rest: Callable[[bool], None], *, is_saved: bool
    ) -> None:
        self.restored_metrics: dict[str, Any] = {}  # what had been logged before the checkpoint
        self.has_ended = False  # no training is left
        self._trainer = trainer
        self._loop = trainer.fit_loop
        self._saved = saved
        self._on_rest = on_rest
        self._wrapped: list[tuple[Any, str]] = []
        self._attributes: PlainAttributes | None = None
        # The generators' states as the loader was made, as this epoch's iterator was, and as it gave its first batch.
        self._marks: dict[str, States] = dict(saved["marks"]) if saved else {}
        self._before_fetch: States | None = None
        self._draws_in_mid_epoch = False
        self._is_saved = is_saved

        epoch_loop = self._loop.epoch_loop
        self._wrap(self._loop, "on_advance_start", self._start_epoch)
        self._wrap(epoch_loop, "advance", self._train_batch)
        self._wrap(self._loop, "on_run_end", self._end)
        if is_saved:
            self._wrap(self._loop, "run", self._run)
            self._wrap(self._loop, "_load_combined_loader_states", self._before_first_iterator)
            self._wrap(epoch_loop, "on_run_start", self._open_epoch)
            self._wrap(epoch_loop.val_loop, "setup_data", self._set_up_validation)

    def close(self) -> None:
        """Gives the loops their own methods back."""
        while self._wrapped:
            delattr(*self._wrapped.pop())

    def is_exact(self, *, in_epoch: bool) -> bool:
        """Returns whether a resume from here would train as the undisturbed `fit` does."""
        reloads_every = self._trainer.reload_dataloaders_every_n_epochs
        if not in_epoch:
            return bool(reloads_every <= 1)
        has_gradients = self._loop.epoch_loop._should_accumulate()
        return not (has_gradients or reloads_every or self._draws_in_mid_epoch)

    def state_dict(self, *, in_epoch: bool) -> dict[str, Any]:
        """Returns this rank's position as plain data."""
        assert self._attributes
        return {
            "in_epoch": in_epoch,
            "marks": self._marks if in_epoch else {"loader": self._marks["loader"]},
            "generators": states_of(self._generators()),
            "attributes": self._attributes.state_dict(),
            "metrics": numbers_among(self._trainer.callback_metrics),  # which a scheduler may be about to read
            "should_stop": bool(self._trainer.should_stop),
            "loaded_in_epoch": self._loop._last_train_dl_reload_epoch,
        }

    def on_batch_fetched(self) -> None:
        """Notes whether a stream draws from the generators that the model uses. Skipping would then not repeat it."""
        if self._before_fetch is not None:
            self._draws_in_mid_epoch |= self._before_fetch != states_of(global_generators())
            self._before_fetch = None

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., None]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments: wrapper(original, *arguments))
        self._wrapped.append((owner, name))

    def _generators(self) -> dict[str, Any]:
        module = self._trainer.lightning_module
        roots = {f"loader {index}": loader for index, loader in enumerate(_loaders_of(self._loop))}
        roots |= {"module": {name: value for name, value in vars(module).items() if name != "_trainer"}}
        roots |= {"trainer": [self._trainer.val_dataloaders, self._trainer.datamodule, *self._trainer.callbacks]}
        return find_generators(roots | {"globals": sys.modules.get(type(module).__module__)})

    def _mark(self, name: str) -> None:
        self._marks[name] = states_of(self._generators())

    def _run(self, run: Callable[[], None]) -> None:
        if self._saved:
            self._trainer.should_stop = self._saved["should_stop"]
            set_states(self._generators(), self._marks["loader"])
        else:
            self._mark("loader")
        run()
        if self._saved:  # no training was left, but the hooks at its end have not run yet
            self._loop.on_run_start()
            self._note_attributes()
            self._resume()
            self._loop.on_run_end()

    def _before_first_iterator(self, load_states: Callable[[], None]) -> None:
        load_states()
        _end_workers_with_each_pass(self._loop)
        self._mark("iterator")

    def _set_up_validation(self, set_up: Callable[[], None]) -> None:
        set_up()
        _end_workers_with_each_pass(self._loop.epoch_loop.val_loop)

    def _start_epoch(self, start: Callable[[], None]) -> None:
        self._note_attributes()
        if self._saved and not self._saved["in_epoch"]:
            self._resume()
        self._on_rest(False)
        start()

    def _open_epoch(self, open_epoch: Callable[[Any], None], fetcher: Any) -> None:
        iterator = self._loop._combined_loader._iterator
        states = states_of(self._generators())
        open_epoch(fetcher)
        if self._loop._combined_loader._iterator is not iterator:  # the first epoch has had one since its setup
            self._marks["iterator"] = states
        self._mark("first batch")

    def _train_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        batches = self._loop.epoch_loop.batch_progress.current.completed
        if self._saved:
            self._skip(fetcher, batches)
            self._resume()
        self._on_rest(True)
        loaders = _loaders_of(self._loop)
        is_stream = len(loaders) > 1 or isinstance(getattr(loaders[0], "dataset", None), IterableDataset)
        if is_stream and batches and self._is_saved and self._trainer.val_check_interval != 1.0:
            self._before_fetch = states_of(global_generators())
        advance(fetcher)

    def _end(self, end: Callable[[], None]) -> None:
        self.has_ended = True
        self._on_rest(False)
        end()

    def _skip(self, fetcher: Any, batches: int) -> None:
        """Reads the epoch's first batches again, from the iterator that gave them."""
        assert self._saved
        self._marks = dict(self._saved["marks"])
        if self._loop._combined_loader._state_dicts():  # such a loader has found its place by itself
            return
        set_states(self._generators(), self._marks["iterator"])
        iter(fetcher)
        set_states(self._generators(), self._marks["first batch"])
        for _ in range(batches):
            batch = next(fetcher)
            if isinstance(batch, Iterator):  # for a `training_step` that takes `dataloader_iter`
                next(batch)

    def _note_attributes(self) -> None:
        if self._attributes or not self._is_saved:
            return
        self._attributes = PlainAttributes(self._trainer.lightning_module, self._users_objects())
        if not self._saved:
            self._tell_ready()

    def _users_objects(self) -> dict[str, Any]:
        others = {f"callback {index}": callback for index, callback in enumerate(self._trainer.callbacks)}
        others["datamodule"] = self._trainer.datamodule
        libraries = ("lightning", "pytorch_lightning", "tuner", "builtins")
        return {name: other for name, other in others.items() if type(other).__module__.split(".")[0] not in libraries}

    def _tell_ready(self) -> None:
        trainer = self._trainer
        loaders = _loaders_of(self._loop)
        parts = self._users_objects() | {
            "module": trainer.lightning_module,
            "optimizers": trainer.optimizers,
            "schedulers": [config.scheduler for config in trainer.lr_scheduler_configs],
            "loaders": loaders,
        }
        pace = [trainer.num_training_batches, trainer.accumulate_grad_batches, trainer.max_steps, trainer.max_epochs]
        pace += [getattr(loader, "batch_size", None) for loader in loaders]  # a stream has no count of batches
        resumer().on_ready(FrameworkTraining(trainer, parts, pace))

    def _resume(self) -> None:
        saved = self._saved
        assert saved and self._attributes
        self._saved = None
        # The state is whole, so what Lightning does to make up for a checkpoint from within a hook would do harm.
        for loop in (self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop):
            loop.on_iteration_done()
        self._loop._last_train_dl_reload_epoch = saved["loaded_in_epoch"]
        self.restored_metrics = {name: torch.tensor(value) for name, value in saved["metrics"].items()}
        self._trainer.callback_metrics.update(self.restored_metrics)
        self._attributes.load_state_dict(saved["attributes"])
        set_states(self._generators(), saved["generators"])
        self._tell_ready()
