from functools import cache

import pytest
from real_projects import Project


@pytest.fixture(scope="session")
def projects():
    """A function from an environment and a package to that project, started once."""
    started = []

    @cache
    def project(base, package):
        started.append(Project(base, package))
        return started[-1]

    yield project
    for each in started:
        each.close()
