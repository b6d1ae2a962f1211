import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

from tests.support.mail import train_on_samples

pytest_plugins = ["tests.support.fixtures", "tests.support.markers", "tests.support.postgres"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Give every test an empty home, and clear the MAILFILTER_ variables of the caller's environment."""
    _remove_settings_variables(monkeypatch)
    monkeypatch.setenv("MAILFILTER_HOME", str(tmp_path / "home"))
    yield tmp_path / "home"
    for model_path in tmp_path.glob("*/model.bin"):  # pytest keeps these directories, and each model is 35 MB
        model_path.unlink()


@pytest.fixture(scope="session")
def trained_home_template(tmp_path_factory):
    """A trained home that tests copy and must not modify."""
    temp_directory = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        _remove_settings_variables(patch)
        train_on_samples(temp_directory, MAILFILTER_HOME=temp_directory / "home")
    return temp_directory / "home"


@pytest.fixture
def trained_filter(trained_home_template, home):
    """A Filter on the test's home, trained on samples 0 to 59 of each class."""
    from mailfilter import Filter

    shutil.copytree(trained_home_template, home)
    return Filter()


def _remove_settings_variables(patch):
    for name in [name for name in os.environ if name.startswith("MAILFILTER_")]:
        patch.delenv(name)
