"""Work that fails on every rank if it fails on one."""

from collections.abc import Iterator
from contextlib import contextmanager

from safetensors import SafetensorError

from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.spec.errors import DsccError, RunError


@contextmanager
def together(mesh: Mesh, action: str, way_out: str | None = None) -> Iterator[None]:
    """Waits for the slowest rank, and raises the first one's error on each. The body must not communicate."""
    failure, report = None, None
    with mesh.hosts.patiently():
        try:
            yield
        except Exception as error:  # Whatever it is, the other ranks are waiting.
            failure = error
            report = isinstance(error, DsccError), _described(error, action, way_out, mesh)
    reports = [other for other in mesh.share(report) if other]
    if reports:
        refused, message = reports[0]
        kind = DsccError if refused else RunError
        raise kind(message) from failure


def _described(error: Exception, action: str, way_out: str | None, mesh: Mesh) -> str:
    if isinstance(error, DsccError):
        return str(error)
    plain = isinstance(error, OSError | SafetensorError | RunError)
    reason = str(error) if plain else f"{type(error).__name__}: {error}"
    where = f" on rank {mesh.rank}" if mesh.plan.world > 1 else ""
    return "\n  ".join(filter(None, (f"cannot {action}{where}: {reason}", way_out)))
