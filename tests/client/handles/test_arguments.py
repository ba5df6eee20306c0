"""Mistakes that are refused before any gateway is asked."""

import pytest

import aiokt as kt


def target():
    pass


@pytest.mark.parametrize(
    "option",
    [
        {"timeout": "5s"},
        {"timeout": float("nan")},
        {"retries": -1},
        {"retries": True},
        {"retry_on": [KeyError("an instance")]},
        {"serialization": "yaml"},
        {"stream_logs": "no"},
        {"request_id": "x" * 2000},
        {"affinity": object()},
        {"workers": [1.5]},
        {"workers": []},
        {"workers": 2},
        {"priority": 101},
        {"priority": 1.5},
        {"run_timeout": 0},
        {"backoff": 5},
        {"backoff": (10, 1)},
        {"backoff": (1, float("inf"))},
        {"delay": -1},
        {"timeot": 1},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError, kt.SerializationError), match=next(iter(option))):
        kt.fn(target).options(**option)


def test_options_add_up_and_leave_the_original_alone():
    plain = kt.fn(target)
    chained = plain.options(timeout=1, retries=2).options(timeout=None, affinity=5)
    assert chained._options.dump() == {"retries": 2, "affinity": "5"} and plain._options.dump() == {}


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: kt.fn(dict), r"use kt\.cls\(dict\)"),
        (lambda: kt.fn(kt.compute()(dict)), r"use kt\.cls\(dict\)"),
        (lambda: kt.fn("name"), r"name=\.\.\."),
        (lambda: kt.cls(target), r"use kt\.fn"),
        (lambda: kt.cls({}), "init_args"),
        (lambda: kt.fn(), "needs an object"),
        (lambda: kt.fn(name="x", get_if_exists=False), "needs an object"),
        (lambda: kt.fn(target).to({"cpus": 1}), r"kt\.Compute"),
        (lambda: kt.fn(target).to(kt.Compute(), init_args={"x": 1}), r"only kt\.cls"),
        (lambda: kt.fn(target).to(kt.Compute(), verbosity="loud"), "verbosity"),
        (lambda: kt.fn(target).to(kt.Compute(kubeconfig_path="other")), r"kt\.config\.kubeconfig"),
        (lambda: kt.cls(dict).to(kt.Compute(), init_args=[1]), "dict of keyword arguments"),
        (lambda: kt.fn(target).deploy(), "no compute"),
        (
            lambda: kt.fn(len, serialization="pickle").to(kt.Compute().serving(auth=False), dryrun=True),
            "auth",
        ),
        (lambda: kt.App("python app.py"), "must be a list"),
        (lambda: kt.App(["python"], health_check="/"), "port="),
        (lambda: kt.AsyncClient(url="gateway:80"), "https://"),
    ],
)
def test_a_mistake_gets_advice(mistake, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        mistake()


def test_app_does_nothing_outside_kt_run():
    assert kt.app(name="x", cpus=1) is None


def test_kubeconfig_path_may_be_any_of_the_files_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOKT_BACKEND", "kubernetes")
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path / 'first'}:{tmp_path / 'second'}")
    assert kt.fn(len).to(kt.Compute(kubeconfig_path=tmp_path / "second"), dryrun=True).service_config
    with pytest.raises(ValueError, match="not the cluster that the settings name"):
        kt.fn(len).to(kt.Compute(kubeconfig_path=tmp_path / "third"), dryrun=True)
