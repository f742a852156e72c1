"""Settings for a process that is halfstep's own, and not a user's program that imports it."""

import atexit
import functools
import gc


@functools.cache
def collect_less_often() -> None:
    """Importing PyTorch makes half a million lasting objects. Searching them for cycles, several times on
    the way in and once on the way out, would take a third of a short command's time."""
    gc.set_threshold(5000, 10, 30)
    atexit.register(gc.freeze)
