"""Short names that most parts use."""

import logging
from pathlib import Path
from typing import Any

State = dict[str, Any]
SOURCE = Path(__file__).read_bytes()  # as it was when this run started
log = logging.getLogger("train")
