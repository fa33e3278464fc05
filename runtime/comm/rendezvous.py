"""How the ranks find each other: through a store at rank 0, which leads to a gloo group."""

import ipaddress
import json
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.rendezvous import rendezvous

from dscc.runtime.spec.errors import DsccError, RunError
from dscc.runtime.system.launchers import (
    LOOPBACK,
    LOOPBACK_INTERFACE,
    TORCH,
    current_task,
    is_on_one_host,
    job_name,
    meeting_place,
)
from dscc.runtime.system.timeout import VARIABLE, timeout


class Route(NamedTuple):
    """The two ends of a rank's connection to the store."""

    own: str
    master: str


class Meeting:
    def __init__(self, rank: int, world: int) -> None:
        self.rank, self.world = rank, world
        self.place: tuple[str, int] | None = None
        """Where the store listens. None if the script has a process group, whose store then serves."""
        self._refusal: DsccError | None = None
        self._store: Any = distributed_c10d._get_default_store() if dist.is_initialized() else None
        # A store outlives torchrun's restarts, and the tasks of another job may come to its port.
        self._name = f"dscc/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"
        self._task = None if dist.is_initialized() else current_task()
        if self._task:
            self._name += f"/{job_name(self._task)}" if not os.environ.get("MASTER_PORT") else ""
            try:
                self.place = meeting_place(self._task)  # Here, as MPI wants the main thread.
            except DsccError as error:
                self._refusal = error
        # Under torchrun, it is the launcher that listens.
        self._is_private = is_on_one_host() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        if self.place and self._is_private:
            self.place = LOOPBACK, self.place[1]
        keep_to_loopback(world)

    def connect(self) -> Any:
        """A gloo group of all ranks, once all have come."""
        if self._refusal:
            raise self._refusal
        if self.place:
            self._store = self._open_store(*self.place)
        return self.further_group("")

    def further_group(self, name: str) -> Any:
        """Another gloo group of all ranks, after `connect`."""
        store: Any = dist.PrefixStore(self._name + name, self._store)  # type: ignore[attr-defined]
        gloo: Any = dist.ProcessGroupGloo
        # By itself gloo would listen where the host's name leads, which on many hosts is the loopback. NCCL does not.
        address = reachable_address(self._routes(store), self.rank)
        if address is None or os.environ.get("GLOO_SOCKET_IFNAME"):
            return gloo(store, self.rank, self.world, timeout())
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout()
        return gloo(store, self.rank, self.world, options)

    def _open_store(self, host: str, port: int) -> Any:
        # Under torchrun a name may take time to appear, as on Kubernetes.
        if self._task and self._task.launcher is not TORCH and _route_to(host) is None:
            raise DsccError(f"cannot find {host}, the host of rank 0", "set MASTER_ADDR to its address")
        url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
        try:
            if self._is_private and self.rank == 0:
                return _private_store(port, self.world)
            store, *_ = next(rendezvous(url, self.rank, self.world, timeout=timeout()))
        except (dist.DistError, OSError) as error:
            reason = str(error).partition("\n")[0]
            if "EADDRINUSE" in reason or "already in use" in reason.lower():
                raise DsccError(f"rank 0 cannot listen on port {port}, which is in use", "set MASTER_PORT") from error
            raise RunError(
                f"the {self.world} ranks did not all meet at {host}:{port} within {timeout().total_seconds():g} s: "
                f"{reason}\n  see that all have started, and check MASTER_ADDR and MASTER_PORT; "
                f"to wait longer, set {VARIABLE} or --timeout to more seconds"
            ) from error
        return store

    def _routes(self, store: Any) -> list[Route | None]:
        host = self.place[0] if self.place else os.environ.get("MASTER_ADDR")
        store.set(f"route/{self.rank}", json.dumps(_route_to(host) if host else None))
        keys = [f"route/{rank}" for rank in range(self.world)]
        store.wait(keys, timeout())
        routes = (json.loads(text) for text in store.multi_get(keys))
        return [route and Route(*route) for route in routes]


def keep_to_loopback(world: int) -> None:
    """Has gloo and NCCL accept no connection from another machine if all ranks are here. The user's choice stands."""
    task = current_task()
    if world == 1 or (task and task.world == world and is_on_one_host()):
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, LOOPBACK_INTERFACE)


def _private_store(port: int, world: int) -> Any:
    """By itself a store listens on all interfaces. The one that torch opens later on this port shares this one."""
    listener = socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN).detach()
    kind: Any = dist.TCPStore  # type: ignore[attr-defined]
    return kind(LOOPBACK, port, world, True, timeout(), multi_tenant=True, master_listen_fd=listener)


def reachable_address(routes: Sequence[Route | None], rank: int) -> str | None:
    """Where the others can reach `rank`, by the way that each reaches the store. None if that is not known."""
    known = [route for route in routes if route]
    if len(known) < len(routes):
        return None
    if not ipaddress.ip_address(known[rank].own).is_loopback:
        return known[rank].own
    # This rank is on the master's host, which the others know better.
    afar = (route.master for route in known if not ipaddress.ip_address(route.master).is_loopback)
    return next(afar, known[rank].own)


def _route_to(host: str) -> Route | None:
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError, UnicodeError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))  # For datagrams this only chooses the route, and sends nothing.
            return Route(probe.getsockname()[0], probe.getpeername()[0])
    return None
