"""Describing an image. Building one is in test_image_steps.py."""

import sys

import pytest

import aiokt as kt
from aiokt._resources.image import Image


def test_requirements_stay_whole_and_options_split():
    reqs = ['a>=1; python_version < "4"', "b --index-url 'https://x/y z'", "-r req.txt", "$(touch x)"]
    [step] = Image().pip_install(reqs)._outline().steps
    assert step.arguments == (reqs[0], "b", "--index-url", "https://x/y z", "-r", "req.txt", "$(touch x)")


def test_only_changed_files_or_force_change_an_images_spec(tmp_path):
    (tmp_path / "a").write_text("1")
    image, forced = Image().copy(tmp_path), Image().run_bash("date", force=True)
    before = image._package()[0]
    assert image._package()[0] == before
    (tmp_path / "a").write_text("22")
    assert image._package()[0] != before
    assert forced._package()[0] != forced._package()[0]


@pytest.mark.parametrize("split", [str.splitlines, lambda text: text.splitlines(True), str])
def test_the_lines_of_a_requirements_file(split):
    text = (
        "\ufeff# it's a comment\r\n\r\n-i https://x/simple\na >= 1, <2  # why\n   # via b\n"
        "b==1 \\\n  ; os_name == 'posix'\n-e git+https://x/y#egg=c\nd @ https://x/d.whl#sha256=0\n"
    )
    [step] = Image().pip_install(split(text))._outline().steps
    assert [" ".join(word.split()) for word in step.arguments] == [
        *("-i", "https://x/simple", "a >= 1, <2", "b==1 ; os_name == 'posix'"),
        *("-e", "git+https://x/y#egg=c", "d @ https://x/d.whl#sha256=0"),
    ]
    assert not Image().pip_install(split("# nothing\n\n"))._outline().steps


def test_requirements_as_on_a_command_line():
    [step] = Image().pip_install(["a b[x,y]>=1,<2 c==1.* -U", "'d>1' e"])._outline().steps
    assert step.arguments == ("a", "b[x,y]>=1,<2", "c==1.*", "-U", "d>1", "e")


def test_hashes_are_dropped_with_a_warning():
    with pytest.warns(RuntimeWarning, match="-r requirements.txt"):
        image = Image().pip_install(["a==1 \\", "  --hash=sha256:00 \\", "  --hash=sha256:11", "b"])
    assert image._outline().steps[0].arguments == ("a==1", "b")


@pytest.mark.parametrize(
    ("version", "tag"),
    [("latest", "latest-{}"), ("2.50.0-gpu", "2.50.0-{}-gpu"), ("2.50.0-py312-cu128", "2.50.0-py312-cu128")],
)
def test_rays_tags_have_the_python_before_the_platform(version, tag):
    python = "py{}{}".format(*sys.version_info)
    assert kt.images.ray(version).image_id == f"rayproject/ray:{tag.format(python)}"
