"""Reading the services file, which needs no gateway."""

import pytest

from aiokt._declared.services_file import ServicesFile
from support.trees import write_tree

MODELS = "def embed(text): ...\nclass Search:\n    def __init__(self, embedder=None): ...\n"
SAMPLE = """\
version: 1
name: shop
x-small: &small {cpus: 0.5, memory: 1Gi}
services:
  embed:
    fn: shop_models.py:embed
    compute:
      <<: *small
      cpus: 2
      env_vars: {DEBUG: no, PYTHON: 3.10, CITY: Zürich}
    image:
      image_id: python:3.12
      run_bash: [echo one, echo two]
      pip_install: numpy
    autoscale: {max_scale: 4}
  search:
    cls: shop_models:Search
    init_args:
      embedder: !service embed
  web:
    app: python -m http.server 8000
    port: 8000
"""


@pytest.fixture
def specs(tmp_path):
    def read(text):
        write_tree(tmp_path, {"s.yaml": text, "shop_models.py": MODELS, "requirements.txt": ""})
        services = ServicesFile(tmp_path / "s.yaml").services()
        return {service.name: service.compute._spec(service.package.code) for service in services}

    return read


def test_what_the_sample_declares(specs):
    embed, search, web = specs(SAMPLE).values()
    assert (embed.pod.cpus, embed.pod.memory, embed.autoscaling.max_scale) == ("2", "1Gi", 4)
    assert embed.pod.env == {"DEBUG": "no", "PYTHON": "3.10", "CITY": "Zürich"}
    assert [step.arguments for step in embed.pod.image.steps] == [("echo one",), ("echo two",), ("numpy",)]
    assert search.code.target.module == "shop_models" and search.code.init_args
    assert (web.code.target.command[-1], web.code.target.port) == ("8000", 8000)


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("  ", "\t").replace("\n", " \t\n"),
        SAMPLE.replace("  ", "\xa0\xa0"),
        SAMPLE.replace("compute:", "Compute:").replace("init_args", "init-args"),
    ],
    ids=["windows", "utf-16", "tabs", "pasted", "letter-case"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(specs, saved):
    assert specs(saved) == specs(SAMPLE)


def test_tabs_inside_a_value_are_kept(specs):
    embed = specs(SAMPLE.replace("[echo one, echo two]", "|\n        all:\n        \tcc"))["embed"]
    assert embed.pod.image.steps[0].arguments == ("all:\n\tcc\n",)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("services:", "service:", "line 4: service: .* did you mean 'services'"),
        ("autoscale:", "autoscaling:", "line 15: services.embed.autoscaling: .* did you mean 'autoscale'"),
        ("max_scale", "max_scales", "line 15: .* did you mean 'max_scale'"),
        ("max_scale: 4", "max_scale: 4, min_scale: 5", "line 15: .*min_scale"),
        ("cpus: 2", "cpus: lots", "line 9: services.embed.compute.cpus: .*lots"),
        ("cpus: 2", "cpus: 2\n      cpus: 3", "line 10: cpus is set twice"),
        ("pip_install", "pip", "line 14: .* did you mean 'pip_install'"),
        ("pip_install: numpy", "copy: absent", "line 14: .*no such file"),
        ("py:embed", "py:embedd", "line 6: .* did you mean 'embed'"),
        ("py:embed", "py:Search", "line 6: .*a class; use cls"),
        ("shop_models:", "absent:", "line 17: .*no file or module 'absent'"),
        ("!service embed", "!service embd", "line 19: .* did you mean 'embed'"),
        ("!service embed", "!servce embed", "line 19: .* did you mean '!service'"),
        ("!service embed", "!service search", "line 18: .*cycle: search -> search"),
        ("!service embed", "&me [*me]", "line 19: this value contains itself"),
        ("!service embed", "!!python/name:os.getcwd ''", "line 19: there is no tag"),
        ("embedder:", "embeder:", "line 18: .* did you mean 'embedder'"),
        ("  web:", "  Embed:", "line 20: .*both named embed"),
        ("port: 8000", "port: http", "line 22: services.web.port: must be a number"),
        ("    port", "\tport", "line 22: .*with a tab"),
        ("port: 8000", "init_args: {a: 1}", "line 22: .*only with cls"),
        ("port: 8000", "fn: shop_models:embed", "line 20: .*exactly one of"),
        ("port: 8000", "port: [8000", "line 23: .*from line 22"),
        ("version: 1", "version: 2\nnovelty: 1", "line 1: .*reads version 1"),
        ("name: shop", "#" * 2**20, "over the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named_with_its_line(specs, old, new, message):
    with pytest.raises(ValueError, match=f"s.yaml.*{message}"):
        specs(SAMPLE.replace(old, new))


@pytest.mark.parametrize(
    ("schedule", "complaint"),
    [
        ("Nightly: {cron: '@daily', args: [1]}", "line 5: .*lower-case"),
        ("nightly: {args: [1]}", "needs a cron"),
        ("nightly: {cron: 0 3 * *, args: [1]}", "wrong number of fields"),
        ("nightly: {cron: '@daily', args: [1], timezone: Berlin}", "Europe/Berlin"),
        ("nightly: {cron: '@daily', args: [1], overlap: no}", "'skip' or 'allow'"),
        ("nightly: {cron: '@daily', args: text}", "args must be a list"),
        ("nightly: {cron: '@daily'}", "missing a required argument: 'text'"),
        ("nightly: {cron: '@daily', args: [1], method: run}", "only with cls"),
    ],
)
def test_a_schedule_is_checked_before_anything_is_deployed(specs, schedule, complaint):
    with pytest.raises(ValueError, match=complaint):
        specs(f"services:\n  embed:\n    fn: shop_models.py:embed\n    schedules:\n      {schedule}\n")
