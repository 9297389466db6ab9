"""Display the executor's progress on standard error."""

import datetime
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from formlets.engine.progress import ProgressCallback

_LOG_SECONDS = 15
_MIN_REPORTED_SECONDS = 3


class ProgressBars(ProgressCallback):
    """Displays a progress bar on a terminal, and otherwise prints a status line every `_LOG_SECONDS`."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        columns = TextColumn("{task.description}"), BarColumn(bar_width=24), TextColumn("{task.fields[text]}")
        self._bars = Progress(*columns, console=self._console, transient=True, redirect_stdout=False)
        self._bar: TaskID | None = None
        self._description = self._unit = ""
        self._total = self._done = self._initial_done = 0
        self._start_time = self._last_log_time = 0.0

    def start_stage(self, description: str, unit: str, total: int, done: int = 0) -> None:
        super().start_stage(description, unit, total, done)
        self._finish_stage()
        self._description = description
        self._unit = unit
        self._total = total
        self._done = done
        self._initial_done = done
        self._start_time = self._last_log_time = time.monotonic()
        if done:
            self.notify(f"Resuming: {done:,} of {total:,} {unit} are already done.")
        if self._console.is_terminal:
            self._bars.start()
            status = self._format_status()
            self._bar = self._bars.add_task(description, total=total, completed=done, text=status)

    def advance(self, units: int) -> None:
        self._done += units
        if self._done >= self._total:
            self._finish_stage()
        elif self._bar is not None:
            self._bars.update(self._bar, completed=self._done, text=self._format_status())
        elif time.monotonic() - self._last_log_time > _LOG_SECONDS:
            self._last_log_time = time.monotonic()
            self.notify(f"{self._description}: {self._format_status()}")

    def notify(self, text: str) -> None:
        self._console.print(text, markup=False, emoji=False)

    def close(self) -> None:
        self._finish_stage()
        if self._console.is_terminal:
            self._bars.stop()

    def _format_status(self) -> str:
        text = f"{self._done:,}/{self._total:,} {self._unit}"
        rate = self._compute_rate()
        if not rate:
            return text
        text += f", {rate:,.{2 * (rate < 10)}f} a second"
        time_remaining = datetime.timedelta(seconds=round((self._total - self._done) / rate))
        return f"{text}, {time_remaining} left" if self._done < self._total else text

    def _compute_rate(self) -> float:
        return (self._done - self._initial_done) / max(time.monotonic() - self._start_time, 1e-6)

    def _finish_stage(self) -> None:
        if self._bar is not None:
            self._bars.remove_task(self._bar)
        is_slow = time.monotonic() - self._start_time > _MIN_REPORTED_SECONDS
        if self._compute_rate() and (is_slow or self._description == "Coding"):
            self.notify(f"{self._description}: {self._format_status()}")
        self._bar = None
        self._initial_done = self._done
