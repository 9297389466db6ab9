"""The entry point, which converts each error to a one-line message and an exit status."""

import gc
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence

import click

# Importing a subject's module registers its commands.
from formlets.cli import classification, coding, generative, io, measurement, model, reporting, statistics  # noqa: F401
from formlets.cli.commands import command
from formlets.cli.output import STOPPED, USAGE, print_status
from formlets.core.errors import FormletsError, FormletsWarning, OptionError, format_as_flags
from formlets.core.summary_text import escape_control_characters

logger = logging.getLogger(__name__)

_INTERRUPTED = "Interrupted. Stored results are kept: run the same command again to resume."


def run(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    try:
        return _invoke_command(arguments)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return USAGE
    except click.ClickException as error:
        message = f"{error.format_message()} See --help."
        status = USAGE
    except FormletsError as error:
        message = format_as_flags(error.message)
        status = USAGE if isinstance(error, OptionError) else STOPPED
    except OSError as error:
        message = str(error)
        status = STOPPED
    except MemoryError:
        message = "Out of memory."
        status = STOPPED
    except click.Abort:
        message = _INTERRUPTED
        status = STOPPED
    print_status(f"formlets: {escape_control_characters(' '.join(message.split()))}")
    return status


def _invoke_command(arguments: Sequence[str] | None) -> int:
    try:
        # The final summary reports the same issues as these warnings.
        with warnings.catch_warnings(action="ignore", category=FormletsWarning):
            return int(command.main(arguments, "formlets", standalone_mode=False))
    except Exception:
        logger.debug("The command failed.", exc_info=True)
        raise


def main() -> None:
    # Dask supplies the parallelism. OpenBLAS reads this variable when NumPy is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Without a handler, Dask would print a traceback for each error that is about to be reported in one line.
    # --verbose replaces this one.
    logging.getLogger().addHandler(logging.NullHandler())
    # A batch system ends a job with SIGTERM, which should close the cluster as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Imports allocate many objects and little garbage, so frequent collections slow small jobs.
    gc.set_threshold(100_000)
    status = run()
    gc.freeze()
    if status == STOPPED:
        # Threads may still be running abandoned tasks, and a normal exit would join them.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
