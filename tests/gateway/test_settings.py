"""Reading where the shared state is."""

import os

import pytest

from aiokt_gateway.settings import SharedState

VARIABLES = {
    "AIOKT_DATABASE_URL": "postgresql://me:hunter2@db/aiokt",
    "AIOKT_BUCKET_URL": "s3://bucket/prefix",
    "AWS_SECRET_ACCESS_KEY": "hunter2",
}


@pytest.mark.parametrize("saved", ["{}", '"{}"', "'{}' ", "{}\r", " {} \r\n", '\ufeff"{}"\r\n'])
def test_values_work_as_people_save_them(monkeypatch, saved):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, saved.format(value))
    assert SharedState.from_environment() == SharedState(*list(VARIABLES.values())[:2])
    assert os.environ["AWS_SECRET_ACCESS_KEY"] == "hunter2"


@pytest.mark.parametrize("name", ["AIOKT_DATABASE_URL", "AIOKT_BUCKET_URL"])
@pytest.mark.parametrize(
    "value", ["", '""', "me:hunter2@db", "mysql://me:hunter2@db", '"s3://hunter2', "s3://"]
)
def test_a_wrong_url_is_named_and_not_shown(monkeypatch, name, value):
    for each in (VARIABLES | {name: value}).items():
        monkeypatch.setenv(*each)
    with pytest.raises(ValueError, match=f"{name} .*must be a URL such as") as caught:
        SharedState.from_environment()
    assert "hunter2" not in str(caught.value)
