import pytest

from racecheck.detect.detector import detector
from support.projects import Project

collect_ignore = ["cases"]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def detecting():
    with detector.aside():
        yield
