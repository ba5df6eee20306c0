"""Targets that a pod with a stock Python image can import."""

import os
import subprocess
import sys


def echo(value):
    return value


def ask(other, value):
    return [os.environ["POD_NAME"], other(value)]


def where():
    return os.getcwd()


def run_python(program, env):
    """Run it with none of the settings that a service is given."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("AIOKT_")}
    env = kept | env | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    return done.stdout + done.stderr
