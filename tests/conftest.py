import signal

import pytest

from lab import Lab


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    for job in lab.jobs:
        job.signal(signal.SIGKILL)
