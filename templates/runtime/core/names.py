"""Short names that most parts use."""

import logging
from typing import Any

State = dict[str, Any]
log = logging.getLogger("train")
