"""What the driver tells each worker once, as it starts."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tuner.record.events import DriverStarted
from tuner.secrets.placeholders import Secrets
from tuner.spec.settings.blocks import Settings

HASH_SEED = "PYTHONHASHSEED"
HANG_GRACE_SECONDS = 3  # past a trial's time limit, after which its worker ends itself


@dataclass(frozen=True)
class WorkerConfig:
    """All that is the same for every attempt of one driver."""

    name: str
    run_id: str
    location: str
    driver: DriverStarted
    settings: Settings
    variables: dict[str, str]  # for the worker to set in its environment
    secrets: Secrets
    gpus: float = 0  # for each rank

    def holding(self, cpu: float, gpu: float) -> WorkerConfig:
        """Returns the config of a worker that was granted these for each rank, whatever the search file asks for."""
        resources = self.settings.resources.model_copy(update={"cpu": cpu})
        return replace(self, settings=self.settings.model_copy(update={"resources": resources}), gpus=gpu)

    @property
    def startup_variables(self) -> dict[str, str]:
        """The variables that Python reads as it starts, so that a worker cannot set them itself.

        With one hash seed, a set of strings has one order on every worker and rank, and after every resume.
        """
        return {HASH_SEED: self.variables.get(HASH_SEED) or "0"}
