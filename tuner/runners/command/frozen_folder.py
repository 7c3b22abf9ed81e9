"""Has moved."""

from tuner.runners.working_folder.image import freeze as freeze
from tuner.runners.working_folder.image import new_scratch as new_scratch
