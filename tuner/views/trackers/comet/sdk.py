"""Imports Comet's SDK so that it does only what it is asked to."""

from __future__ import annotations

import logging
import os
import sys
from typing import Any

_SETTINGS = {
    "COMET_ERROR_TRACKING_ENABLE": "0",
    "COMET_AUTO_LOG_ENV_DETAILS": "0",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "COMET_DISABLE_ANNOUNCEMENT": "1",
    "COMET_LOGGING_CONSOLE": "CRITICAL",
    # By default, the SDK sends only 15,000 of the points that an archive has of one metric.
    "COMET_OFFLINE_SAMPLING_SIZE": str(sys.maxsize),
}


def import_comet() -> Any:
    """Returns `comet_ml`, without crash reports, cloud probes, a banner, or patches to other libraries."""
    os.environ.update(_SETTINGS)
    import comet_ml

    logging.getLogger("comet_ml").setLevel(logging.WARNING)
    return comet_ml


def server_address() -> str:
    """Returns the address under which the SDK finds its server, without a final slash."""
    config = import_comet().config
    address: str = config.get_comet_url_override(config.get_config())
    return address.rstrip("/")


def api_key() -> str | None:
    """Returns the key from the environment or from Comet's config file."""
    config = import_comet().config
    key: str | None = config.get_api_key(None, config.get_config())
    return key
