"""Has moved."""

from tuner.runners.working_folder.folder import kept_name as kept_name
