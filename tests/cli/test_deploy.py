"""`kt deploy`, of a services file or a Python file."""

import pytest

from support.trees import write_tree

MODELS = """
def words(text):
    yield from text.split()


class Search:
    def __init__(self, splitter, limit=1):
        if limit < 0:
            raise ValueError("no negative limits")
        self.splitter, self.limit = splitter, limit

    async def first(self, text):
        return [word async for word in self.splitter(text)][: self.limit]
"""
SERVICES = """\
services:
  search:
    cls: models.py:Search
    init_args:
      splitter: !service words
      limit: 2
  words:
    fn: models:words
    compute:
      secrets: [{name: key, env_vars: [KEY], override: true}]
"""
SPARE = "  spare: {fn: 'models.py:words'}\n"


def states(outcomes):
    return {each["name"]: each["state"] for each in outcomes}


def test_a_services_file_through_its_life(kt):
    def declare(text):
        write_tree(kt.directory, {"services.yaml": text, "models.py": MODELS, "requirements.txt": ""})

    kt = kt.using(KEY="one")
    declare(SERVICES + SPARE)
    assert [each["action"] for each in kt.json("deploy", "services.yaml", "--dry-run")] == ["create"] * 3
    assert kt.json("list") == []
    assert set(states(kt.json("deploy", "services.yaml")).values()) == {"deployed"}
    assert kt.json("call", "search.first", "a b c") == ["a", "b"]
    kt("deploy", "models.py:words", "--name", "stranger")

    declare(SERVICES.replace("limit: 2", "limit: 3\n    serving: {max_queued: 5}"))
    plan = kt("deploy", "services.yaml", "--dry-run", "--prune").stdout.splitlines()
    assert [line for line in plan if line[0] != " "] == [
        "~ search: update",
        "= words: keep",
        "- spare: remove",
    ]
    assert "    serving.max_queued: (default) -> 5" in plan
    assert "--yes" in kt.refuses("deploy", "services.yaml", "--prune")
    outcomes = kt.json("deploy", "services.yaml", "--prune", "--yes")
    assert states(outcomes) == {"search": "deployed", "words": "unchanged", "spare": "removed"}
    assert [each["revision"] for each in outcomes] == [2, 1, None]

    declare(SERVICES.replace("limit: 2", "limit: -1"))
    failed = kt.using(KEY="two")("deploy", "services.yaml", code=1)
    assert [line.split()[:2] for line in failed.stdout.splitlines()[1:]] == [
        ["search", "failed"],
        ["words", "deployed"],
    ]
    last = failed.stderr.splitlines()[-1]
    assert last.startswith("error: search: ") and last.endswith("ValueError: no negative limits")
    assert kt.json("call", "search.first", "a b c d") == ["a", "b", "c"]

    assert kt.json("teardown", "services.yaml", "--yes") == {"removed": ["search", "words"]}
    assert kt.json("teardown", "--prefix", "str", "--yes") == {"removed": ["stranger"]}


@pytest.mark.parametrize(
    ("last", "code", "error"),
    [
        ("{fn: 'models:words', compute: {cpu: 1}}", 2, "line 3: services.bad.compute.cpu"),
        ("{fn: 'models:words', compute: {secrets: [absent]}}", 3, "absent"),
    ],
)
def test_nothing_is_deployed_unless_the_whole_file_is_sound(kt, last, code, error):
    write_tree(kt.directory, {"s.yaml": f"services:\n{SPARE}  bad: {last}\n", "models.py": MODELS})
    assert error in kt.refuses("deploy", "s.yaml", code=code)
    assert kt.json("list") == []


def test_a_file_that_import_cannot_reach_is_deployed_with_flags(kt):
    source = "import os\nclass A:\n def __init__(s, x): s.x = x\n def get(s): return s.x, os.environ['V']"
    write_tree(kt.directory, {"token.py": source})
    words = "deploy", "token.py:A", "--init-args", '{"x": 1e-3}', "--compute", '{"env_vars": {"V": 3.10}}'
    kt(*words)
    assert states(kt.json(*words, "--if-changed")) == {"a": "unchanged"}
    assert kt.json("call", "a.get") == [0.001, "3.10"]
    kt("teardown", "a", "--yes")


def test_mistakes_in_python_files(kt):
    write_tree(kt.directory, {"models.py": MODELS, "broken.py": "x = 1\nimport no_such_module\n"})
    assert "did you mean 'models.py'" in kt.refuses("deploy", "model.py")
    assert "did you mean 'Search'" in kt.refuses("deploy", "models.py:Serch")
    assert "@kt.compute" in kt.refuses("deploy", "models.py")
    failed = kt("deploy", "broken.py", code=1).stderr
    assert 'broken.py", line 2' in failed and "aiokt" not in failed


def test_variables_given_as_a_flag_leave_a_decorated_service_its_username(kt):
    """Its workers import the decorators again, and on a cluster nothing else tells them the prefix."""
    write_tree(kt.directory, {"one.py": "import aiokt as kt\n@kt.compute()\ndef one(): ...\n"})
    words = ("deploy", "one.py", "--dry-run", "--compute", "{env_vars: {MODE: fast}}")
    [plan] = kt.using(AIOKT_USERNAME="ada").json(*words)
    wanted = {change["key"]: change["new"] for change in plan["changes"]}
    assert (wanted["pod.env.MODE"], wanted["pod.env.AIOKT_USERNAME"]) == ("fast", "ada")


def test_a_dry_run_speaks_in_the_terms_of_a_services_file(kt):
    write_tree(kt.directory, {"two.py": "def two(): ...\n"})
    flags = ("--compute", "{cpus: 2, env_vars: {MODE: fast}}", "--autoscale", "{max_scale: 3}")
    lines = kt("deploy", "two.py:two", "--dry-run", *flags).stdout.splitlines()[1:]
    shown = dict(line.strip().split(": ") for line in lines)
    assert len(shown) == len(lines) and not any(key.startswith(("code.", "pod.")) for key in shown)
    wanted = {
        "target": "two",
        "compute.cpus": "2",
        "compute.env_vars.MODE": "fast",
        "autoscale.max_scale": "3",
    }
    assert wanted.items() <= shown.items()


def test_a_readme_changes_only_the_services_that_may_read_it(kt):
    files = {"s.yaml": "services:\n  one: {fn: 'a.py:f'}\n", "a.py": "def f(): ...\n", "pyproject.toml": ""}
    write_tree(kt.directory, files)
    kt("deploy", "s.yaml")
    write_tree(kt.directory, {"README.md": "Hello"})
    planned = kt("deploy", "s.yaml", "--dry-run")
    assert planned.stdout == "= one: keep\n" and "Only README.md changed" in planned.stderr
    write_tree(kt.directory, {"a.py": "import glob\ndef f(): return glob.glob('*.md')\n"})
    kt("deploy", "s.yaml")
    write_tree(kt.directory, {"README.md": "Hello again"})
    assert [each["action"] for each in kt.json("deploy", "s.yaml", "--dry-run")] == ["update"]
    kt("teardown", "one", "--yes")
