"""Watching what a process holds, and running the scripts beside the tests."""

import contextlib
import gc
import multiprocessing.forkserver
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[2]
# Far longer than anything should take, even on a busy machine; only a hang reaches it.
PATIENCE = 120

needs_proc = pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's /proc")


def children():
    """Return the living or unreaped descendants, less the servers that last as long as we do."""
    found = set()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            command = "" if child.status() == psutil.STATUS_ZOMBIE else " ".join(child.cmdline())
            is_service = "resource_tracker" in command or "forkserver" in command
            if not (is_service and child.ppid() == os.getpid()):
                found.add(child.pid)
    return found


def descriptors():
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add((name, os.readlink(f"/proc/self/fd/{name}")))
    return found


def shared_maps():
    """Return the maps of nameless files, in /dev/shm or spilled from it."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line for line in lines if " rw-s " in line and "(deleted)" in line and "/sem." not in line}


def holdings():
    return {
        "processes": children(),
        "threads": {thread.ident for thread in threading.enumerate()},
        "descriptors": descriptors(),
        "shared memory": shared_maps(),
    }


@contextlib.contextmanager
def nothing_left():
    """Fail if the block leaves anything behind. The cycle collector is off, so it cannot tidy up for us."""
    if multiprocessing.get_all_start_methods()[0] == "forkserver":
        multiprocessing.forkserver.ensure_running()  # Its pipes last as long as we do.
    before = holdings()
    gc.disable()
    try:
        yield
        left = {kind: held - before[kind] for kind, held in holdings().items() if held - before[kind]}
    finally:
        gc.enable()
    assert not left, left


def bytes_read():
    """Count what this process and its reaped children have read from files."""
    return int(Path("/proc/self/io").read_text().split()[1])


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def script(name, *arguments):
    return [sys.executable, "-m", f"tests.loading.scripts.{name}", *map(str, arguments)]


@contextlib.contextmanager
def started(command):
    """Start a command in a process group of its own, of which nothing outlives the block."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
            process.kill()


def run(command):
    """Run a command that must succeed, and give its output and its errors."""
    with started(command) as process:
        output, errors = process.communicate(timeout=5 * PATIENCE)
    assert process.returncode == 0, errors
    return output, errors


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


# torchrun's own launcher forks beside its store's thread, and a rank can then inherit the resolver's lock.
FORKED_RANKS = """
import importlib, os, pathlib, sys, torch.multiprocessing
size, port, name, folder, *arguments = sys.argv[1:]
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
os.environ.update(GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")
main = importlib.import_module(name).main

def as_rank(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    main(pathlib.Path(folder), *arguments)

torch.multiprocessing.start_processes(as_rank, nprocs=int(size), start_method="fork")
"""


def run_ranks(python, world_size, name, folder, *arguments, fresh=False):
    """Run a module's `main(folder, *arguments)` on ranks that meet over loopback.

    The ranks are forked once the module is imported, with torchrun's variables. With `fresh`, torchrun runs
    the module in new interpreters, whose hash seeds differ.
    """
    if fresh:
        address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
        command = "-m", "torch.distributed.run", f"--nproc-per-node={world_size}", *address, "-m"
    else:
        command = "-c", FORKED_RANKS, world_size, free_port()
    environment = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    with contextlib.chdir(ROOT):
        python.output(*command, name, folder, *arguments, env=environment)
