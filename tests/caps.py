"""Try absurd input where a missing limit cannot fill the machine's memory."""

import multiprocessing
import resource

import psutil


def run_within_caps(work, more_bytes=1 << 30):
    """Run it in a fork that may take `more_bytes`, and 20 seconds of CPU time."""

    def capped():
        room = psutil.Process().memory_info().vms + more_bytes
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        work()

    process = multiprocessing.get_context("fork").Process(target=capped)
    process.start()
    process.join(300)
    process.kill()
    assert process.exitcode == 0
