"""A worker process: it does one job at a time, until the training process hangs up."""

import contextlib
import gc
import os
import select
import signal
import socket
import threading
import time
from typing import Any

import torch

from cellpipes._engine.stage import JobContext
from cellpipes._engine.workers.channel import Channel, Message, SharedPool
from cellpipes._engine.workers.errors import describe
from cellpipes._runtime.buffers import BufferPool
from cellpipes._runtime.resources import Resources
from cellpipes._runtime.seeding import cpu_by_default
from cellpipes._runtime.shared_pickle import ReceivedPickle

# Below the time after which the training process kills a worker.
_GRACE_SECONDS = 0.5


def _exit_on_hangup(link: socket.socket) -> None:
    """End a busy worker whose loader was closed or whose parent was killed."""
    watch = select.poll()
    watch.register(link, select.POLLHUP)
    watch.poll()
    time.sleep(_GRACE_SECONDS)  # An idle worker ends by itself, and flushes its output.
    os._exit(0)


def _answer(channel: Channel, context: JobContext, job: Any) -> Message:
    try:
        function, arguments = job()
        result = function(context, *arguments)
        try:
            return channel.write(result)
        except OSError:
            raise
        except Exception as error:
            raise TypeError(
                f"A batch cannot be pickled, so it cannot leave its worker: {error}. "
                "Leave that value out, add it with .attach(), or use workers=0."
            ) from error
    except Exception as error:
        return channel.write(describe(error, channel.parent_class_ids))


def serve(link: socket.socket, payload: JobContext | ReceivedPickle) -> None:
    """Run in the worker. `payload` is inherited after a fork, and pickled otherwise."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The training process decides what Ctrl-C means.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    gc.freeze()  # A collection would copy the parent's pages, and finalize its garbage a second time.
    torch.set_num_threads(1)  # OpenMP does not survive a fork.
    threading.Thread(target=_exit_on_hangup, args=(link,), daemon=True).start()
    shared = SharedPool()
    channel = Channel(link, shared)
    with contextlib.suppress(EOFError, ConnectionError), cpu_by_default():
        try:
            context, channel.parent_class_ids = (
                payload.load() if isinstance(payload, ReceivedPickle) else (payload, None)
            )
        except Exception as error:
            channel.send(channel.write(describe(error, channel.parent_class_ids)))
            return
        # Users' code may keep what it sees, so only our own stages build batches in shared memory.
        pool = BufferPool() if any(stage.calls_user_code for stage in context.stages) else shared
        context = context._replace(resources=Resources(pool.allocate))
        channel.send(channel.write(None))
        while True:
            message = _answer(channel, context, channel.receive())
            channel.send(message)
            del message
