"""The manual: its examples run, and its links lead somewhere."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import aiokt as kt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, marker=""):
    return re.findall(rf"^```python{marker}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.early
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_page_runs_as_one_script(page, tmp_path):
    (tmp_path / "example.py").write_text("\n\n".join(examples(page)))
    with kt.testing.gateway():
        done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_examples_that_need_a_cluster_compile():
    found = [(page, example) for page in PAGES for example in examples(page, " no-run")]
    assert found
    for page, example in found:
        compile(example, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or anchor in anchors(linked), f"{linked.name} has no heading for #{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(r"`((?:aiokt|gateway|pod_server|tests)/[\w/]+(?:\.py|/))`", page.read_text())
    assert named or page.name != "architecture.md"
    assert [path for path in named if not (ROOT / path).exists()] == []
