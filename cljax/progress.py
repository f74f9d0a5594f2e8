"""Shows on standard error how far a download or an encoder's pass has come."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_SECONDS_BETWEEN_LINES = 10.0


@contextlib.contextmanager
def shown(work: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A function to call with the amount done so far.

    A terminal gets a bar, which goes when the work ends. A log file gets a line now and then.
    """
    if not (sys.stderr and sys.stderr.isatty()):
        yield _line_writer(work, total)
        return
    import rich.console  # Slow to import, and most commands show no progress here.
    import rich.markup
    import rich.progress

    with rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(rich.markup.escape(work), total=total)
        yield lambda done: bar.update(task, completed=done)


def _line_writer(work: str, total: int | None) -> Callable[[int], None]:
    last = time.monotonic()

    def write(done: int) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            amount = f"{done:,} of {total:,}" if total else f"{done:,}"
            print(f"{work}: {amount}", file=sys.stderr, flush=True)
            last = time.monotonic()

    return write
