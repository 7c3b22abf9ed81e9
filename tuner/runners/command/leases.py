"""Has moved."""

from tuner.runners.working_folder.leases import MAX_LEASES as MAX_LEASES
from tuner.runners.working_folder.leases import end_lease as end_lease
from tuner.runners.working_folder.leases import is_wanted_by_writer as is_wanted_by_writer
from tuner.runners.working_folder.leases import take_lease as take_lease
