"""A copy of the script in its work folder."""

from pathlib import Path

from runtime.core.names import log
from runtime.slots import args
from runtime.storage.files import write_file

SOURCE = Path(__file__).read_bytes()


def record_source(iteration: int) -> None:
    path = args.work_dir / "train.py"
    if path.exists() and path.read_bytes() != SOURCE:
        earlier = path.with_name(f"train.until_iter_{iteration}.py")
        while earlier.exists():
            earlier = earlier.with_suffix(".again.py")
        path.rename(earlier)
        log.warning(f"The script has changed. What {path} held is now {earlier}.")
    write_file(path.name, lambda file: file.write(SOURCE))
