"""Runs the command in a process of its own."""

import os
import subprocess
import sys


def command_line(*arguments):
    return [sys.executable, "-m", "headrace", *map(str, arguments)]


def headrace(*arguments, stdin=b"", env=None):
    environment = os.environ | (env or {})
    result = subprocess.run(command_line(*arguments), input=stdin, capture_output=True, env=environment, timeout=300)
    assert b"Traceback" not in result.stderr, result.stderr.decode()
    return result.returncode, result.stdout.decode(), result.stderr.decode()
