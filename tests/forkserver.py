"""Runs a Python command line in a fork of a process that has imported cellpipes, which saves seconds.

Use the `python` fixture where a test needs a process of its own, such as one that may crash. A test of
imports, or of variables that libraries read on import, needs a fresh interpreter.
"""

import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


class ForkServer:
    """The tests' end. It starts the server on first use."""

    def __init__(self):
        self.process = None

    def run(self, *arguments, env=None):
        """Do as `subprocess.run` on `python -c CODE ...` or `python -m MODULE ...`. `env` adds variables."""
        if self.process is None:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.forkserver"],
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        arguments = [str(argument) for argument in arguments]
        with tempfile.TemporaryDirectory() as folder:
            outputs = [os.path.join(folder, name) for name in ("stdout", "stderr")]
            request = [arguments, os.getcwd(), {**os.environ, **(env or {})}, outputs]
            try:
                print(json.dumps(request), file=self.process.stdin, flush=True)
                status = int(self.process.stdout.readline())
            except BaseException:  # After a timeout, the hung command must not hold up the next test.
                self.close()
                raise
            return subprocess.CompletedProcess(arguments, status, *(Path(p).read_text() for p in outputs))

    def output(self, *arguments, env=None):
        """Return what a command that must succeed printed."""
        done = self.run(*arguments, env=env)
        assert done.returncode == 0, done.stdout[-200:] + done.stderr
        return done.stdout

    def close(self):
        if self.process is not None:
            with self.process:
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process = None


def execute(arguments, folder, environment, outputs):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate([os.devnull, *outputs]):
        with open(path, "w" if number else "r") as file:
            os.dup2(file.fileno(), number)
    flag, target, *sys.argv[1:] = arguments
    if flag == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, vars(types.ModuleType("__main__")))


def serve():
    import tests.preload  # noqa: F401

    gc.freeze()  # The forks' collections then skip, and so do not copy, what the imports made.
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            execute(*json.loads(line))
            return  # The fork ends as any program does, with its exit handlers.
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    serve()
