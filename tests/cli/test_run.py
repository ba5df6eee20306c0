"""`kt run`."""

import os
import signal

from aiokt.wire.host.home import LocalHome
from support.trees import write_tree

SCRIPT = """
import os, sys, time

import aiokt as kt

print("starting", flush=True)
kt.app(name="job", env_vars={"WHERE": "there"})

for number in range(3000):
    print(number)
print(os.environ["WHERE"], sys.argv[1:], flush=True)
time.sleep(0.5)  # so that some output comes after the deploy; either order must work
print("last", end="")
sys.exit(7)
"""


def test_every_line_is_shown_once_and_the_exit_code_is_the_commands(kt):
    write_tree(kt.directory, {"train.py": SCRIPT})
    shown = kt("run", "python", "train.py", "--name", "x", code=7).stdout.splitlines()
    assert shown == ["starting", *map(str, range(3000)), "there ['--name', 'x']", "last"]
    assert kt.json("list") == []


def test_a_burst_of_more_lines_than_a_log_keeps_is_shown_whole(kt):
    assert kt("run", "seq", "60000").stdout.split() == [str(number + 1) for number in range(60000)]


def test_a_run_and_a_log_tail_outlive_their_gateway(alone, tmp_path_factory):
    os.mkfifo(pipe := tmp_path_factory.mktemp("pipes") / "pipe")
    home = tmp_path_factory.mktemp("home")
    kt, script = alone.using(AIOKT_HOME=str(home)), f"seq 100; cat {pipe}; seq 101 200; cat {pipe}; exit 3"
    try:
        with kt.started("run", "--name", "counting", "sh", "-c", script) as running:
            shown = [running.stdout.readline() for _ in range(100)]
            with kt.started("logs", "counting", "--follow") as tail:
                tailed = [tail.stdout.readline() for _ in range(100)]
                gateway = LocalHome(home).gateway().process
                gateway.signal(signal.SIGSTOP)
                pipe.write_text("")
                gateway.kill()
                tailed += [tail.stdout.readline() for _ in range(100)]
                pipe.write_text("")
                assert (tail.stdout.read(), tail.wait()) == ("", 0)
            shown += running.stdout.readlines()
            assert running.wait() == 3
        assert shown == [line.split(" ")[-1] for line in tailed] == [f"{n + 1}\n" for n in range(200)]
        assert kt.json("list") == []
    finally:
        kt("local", "stop")


def test_a_command_that_ends_at_once_or_cannot_start(kt):
    assert kt("run", "echo", "hi").stdout == "hi\n"
    assert "no-such-program" in kt("run", "no-such-program", code=1).stderr


def test_an_interrupt_ends_the_service_but_async_leaves_it(kt):
    command = ("sh", "-c", "echo up; sleep 600")
    with kt.started("run", *command) as running:
        assert running.stdout.readline() == "up\n"
        running.send_signal(signal.SIGINT)
        assert running.wait() == 130
    kt("run", "--async", "--name", "kept", *command)
    assert "exists already" in kt.refuses("run", "--name", "kept", *command)
    with kt.started("logs", "kept", "--follow") as logs:
        assert logs.stdout.readline().endswith(") up\n")
        assert kt.json("teardown", "--all", "--yes") == {"removed": ["kept"]}
        assert logs.wait() == 0


def test_async_takes_a_service_over_from_the_run_that_attends_it(kt):
    with kt.started("run", "--name", "shared", "sh", "-c", "echo first; sleep 600") as attending:
        assert attending.stdout.readline() == "first\n"
        kt("run", "--async", "--name", "shared", "--compute", "{cpus: 0.2}", "sleep", "600")
        attending.send_signal(signal.SIGINT)
        assert "Traceback" not in attending.communicate()[1]
    assert kt.json("teardown", "--all", "--yes") == {"removed": ["shared"]}


def test_async_does_not_wait_for_the_command_that_another_run_attends(kt):
    with kt.started("run", "--name", "shared", "sh", "-c", "echo first; sleep 6000") as attending:
        assert attending.stdout.readline() == "first\n"
        kt("run", "--async", "--name", "shared", "sleep", "6000")  # into the same pod
        assert "Traceback" not in attending.communicate()[1]
    assert kt.json("teardown", "--all", "--yes") == {"removed": ["shared"]}


def test_a_name_that_is_given_stays_even_if_it_is_the_scripts_own(kt):
    show = "import os\nprint(os.environ['KT_SERVICE_NAME'])\n"
    write_tree(kt.directory, {"plain.py": show, "named.py": "import aiokt\naiokt.app(name='named')\n" + show})
    assert kt("run", "--name", "plain", "python", "plain.py").stdout == "plain\n"
    assert kt("run", "python", "named.py").stdout == "named\n"
    assert kt("run", "python", "plain.py").stdout.startswith("plain-")
