"""Progress reporting for the stages of a command."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import ClassVar

from numba.core import event

logger = logging.getLogger(__name__)


class ProgressCallback:
    """Receives progress events and logs them. Subclasses also display them."""

    def start_stage(self, description: str, unit: str, total: int, done: int = 0) -> None:
        """Start a stage of `total` units, of which a previous run completed `done`."""
        logger.info("%s: %d of %d %s to do", description, total - done, total, unit)

    def advance(self, units: int) -> None:
        """Count `units` of the current stage as completed."""

    def notify(self, text: str) -> None:
        """Report an event that explains a delay."""
        logger.info("%s", text)

    def iter_with_progress[Item](self, items: Iterable[Item], units: Callable[[Item], int]) -> Iterator[Item]:
        """Yield `items`, and advance by ``units(item)`` after each."""
        for item in items:
            yield item
            self.advance(units(item))


class _CompilationListener(event.Listener):
    has_notified: ClassVar = False

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify

    def on_start(self, _: event.Event) -> None:
        if not _CompilationListener.has_notified:
            _CompilationListener.has_notified = True
            self._notify("Compiling for this processor. It takes some seconds, the first time only.")

    def on_end(self, _: event.Event) -> None:
        pass


def notify_of_compilation(notify: Callable[[str], None]) -> AbstractContextManager[object]:
    """Return a context in which compiling a kernel calls `notify`, at most once per process."""
    return event.install_listener("numba:compile", _CompilationListener(notify))
