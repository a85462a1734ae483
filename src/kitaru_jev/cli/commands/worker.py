"""`kitaru-jev worker`."""

import signal
lazy import logging

from kitaru_jev.cli import restore_gc_threshold
from kitaru_jev.cli.options import Concurrency, ServerUrl
from kitaru_jev.concurrency import WORKER_CONCURRENCY
lazy from kitaru_jev.runs.worker.resident import ShutdownSignal, load_worker_config, serve_queue
lazy from kitaru_jev.storage.server.client import KitaruServer


def run_command(
    *, concurrency: Concurrency = WORKER_CONCURRENCY, name: str | None = None, server: ServerUrl = None
) -> None:
    """Serve TypeSafe evaluator tasks from Kitaru's queue. SIGTERM or Ctrl-C drains; a second one cancels.

    Kitaru's KITARU_WORKER_* variables set the rest, apart from the scope, which KITARU_WORKER_ID alone changes.

    Args:
        name: The worker's name in Kitaru.
    """
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("kitaru.worker").setLevel(logging.INFO)
    config, shutdown = load_worker_config(concurrency=concurrency, **({"name": name} if name else {})), ShutdownSignal()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: shutdown.send())
    with KitaruServer(server) as kitaru:
        restore_gc_threshold()
        kitaru.run(serve_queue(kitaru.client, config, shutdown))
