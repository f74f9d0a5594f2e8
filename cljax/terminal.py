"""What every command shares: a parser whose errors are one line, and the exit status."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from cljax.checks import InputError, RunFailed


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)")


def exit_status(command: Callable[[], None]) -> int:
    """Runs a command, and turns its expected errors into one line and an exit status."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # Names such as "150°" must not crash an ASCII log.
            stream.reconfigure(errors="replace")
    try:
        command()
    except (InputError, RunFailed) as error:
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)):
            raise
        print(
            "error: out of memory: lower the width, the memory's size or the batch", file=sys.stderr
        )
        return 2
    except KeyboardInterrupt:
        print("error: interrupted; finished work is saved", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0
