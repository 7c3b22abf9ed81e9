"""Ways in which people keep state in a task. Importing a module adds its own to `HABITS`."""

from tests.training.habits import loaders, modules, optimizers, values
from tests.training.habits.base import HABITS, Mixed

__all__ = ["HABITS", "Mixed", "loaders", "modules", "optimizers", "values"]
