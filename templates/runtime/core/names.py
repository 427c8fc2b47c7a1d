"""Short names that most parts use."""

import logging
from pathlib import Path
from typing import Any

State = dict[str, Any]
SOURCE = Path(__file__).read_bytes()
log = logging.getLogger("train")
