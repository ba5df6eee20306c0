"""Describing an image. Building one is in test_image_steps.py."""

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
