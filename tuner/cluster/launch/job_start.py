"""The start of a submitted job: it sets the job's variables, and runs the search.

Ray keeps a job's description, and shows it to all users of the cluster. So the variables, which also carry the search's
secrets, travel sealed in the job's folder, and the description has only the key.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from tuner.secrets.jobs import new_key, sealed

KEY_VARIABLE = "TUNER_JOB_KEY"
UMASK_VARIABLE = "TUNER_JOB_UMASK"  # the job's copies have lost the modes of the user's files
SEALED_FILE = ".variables"


def seal_variables(variables: dict[str, str], folder: Path) -> str:
    """Writes the variables into the job's folder, and returns their key."""
    key = new_key()
    (folder / SEALED_FILE).write_bytes(sealed(json.dumps(variables).encode(), key))
    return key


def main() -> None:
    """Sets the variables, and replaces this process with `tune-run`."""
    key = os.environ.pop(KEY_VARIABLE)
    os.environ.update(json.loads(sealed(Path(SEALED_FILE).read_bytes(), key)))
    os.umask(os.umask(0) | int(os.environ.pop(UMASK_VARIABLE)))
    os.execv(sys.executable, [sys.executable, "-m", "tuner.cli.run", *sys.argv[1:]])


if __name__ == "__main__":
    main()
