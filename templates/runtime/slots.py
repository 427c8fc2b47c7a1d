"""What a spec decides in the runtime. No script holds these two names.

`if has.workers:` is settled when a script is rendered, and leaves only the branch that
applies. `spec.batch_size` becomes the script's expression for it, such as `BATCH_SIZE`.
"""

from typing import Any


class Switches:
    """The generator's `Traits`. Imported as it is, the runtime has them all on."""

    def __getattr__(self, name: str) -> bool:
        return True


has = Switches()
spec: Any = None  # the generator's `Slots`
args: Any = None  # the script's flags
