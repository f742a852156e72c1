"""Taking part in a job of several processes."""

import ipaddress
import itertools
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from halfstep import messages
from halfstep.engine.parallel.lifeline import Failure, Lifeline
from halfstep.engine.parallel.place import Place
from halfstep.engine.parallel.world import TO_WAIT, World
from halfstep.errors import Stopped, TrainingError

_TO_MEET = timedelta(minutes=15)
_meetings = itertools.count()


def print_failure(failure: Failure) -> None:
    messages.console.show_cursor()
    print(f"error: {failure.text}", file=sys.stderr, flush=True)


@contextmanager
def joined(place: Place, show: Callable[[Failure], None] = print_failure) -> Iterator[World]:
    """An error in any process does not return: it goes to `show` in one of them, and all exit."""
    owns_group = not dist.is_initialized()
    try:
        store = _meet(place)
        lifeline = Lifeline(place, store, show)
    except (dist.DistError, OSError) as error:
        raise TrainingError(
            f"process {place.rank} of {place.size} could not meet the others at {place.rendezvous}: "
            f"{str(error).splitlines()[0]}. Check that all were started, and MASTER_ADDR and MASTER_PORT."
        ) from None
    stop = None
    try:
        if interface := _interface_to_peers(place, store, lifeline.addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if owns_group:
            dist.init_process_group(
                "gloo", store=store, rank=place.rank, world_size=place.size, timeout=TO_WAIT
            )
        hosts = dist.group.WORLD if owns_group else dist.new_group(backend="gloo", timeout=TO_WAIT)
        with messages.muted() if place.rank else nullcontext():
            yield World(place, hosts)
    except Stopped as stopped:
        stop = stopped
    except BaseException as error:
        lifeline.fail(error)
    lifeline.close()
    if owns_group:
        dist.destroy_process_group()
    if stop:
        raise stop


def _meet(place: Place) -> Any:
    if dist.is_initialized():  # by the program that calls halfstep
        store = dist.distributed_c10d._get_default_store()
    else:
        store = next(dist.rendezvous(place.rendezvous, place.rank, place.size, timeout=_TO_MEET))[0]
        store.set_timeout(_TO_MEET)
    # torchrun's store outlives a restart, and a program may train more than once.
    return dist.PrefixStore(
        f"halfstep/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_meetings)}", store
    )


def _interface_to_peers(place: Place, store: Any, addresses: list[str]) -> str | None:
    """Left alone, gloo takes the address of the host's name, which is often one that only it can reach."""
    own = [address.removeprefix("::ffff:") for address in addresses]
    outer = [address for address in own if not ipaddress.ip_address(address).is_loopback]
    if place.rank == 0:
        store.set("address", (outer or own)[0])
    address = outer[0] if outer else store.get("address").decode()
    if sys.platform != "linux":
        return None
    import fcntl

    get_address = 0x8915  # SIOCGIFADDR in sockios.h
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                if (
                    socket.inet_ntoa(fcntl.ioctl(probe, get_address, name.encode().ljust(40, b"\0"))[20:24])
                    == address
                ):
                    return name
    return None
