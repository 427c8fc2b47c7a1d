from contextlib import ExitStack

import pytest
from hosts import ADDRESSES, Host, connect, require_namespaces


@pytest.fixture
def hosts(lab):
    require_namespaces()
    with ExitStack() as stack:
        pair = []
        for name in ADDRESSES:
            pair.append(Host(name, lab))
            stack.callback(pair[-1].remove)
        connect(*pair)
        yield pair
