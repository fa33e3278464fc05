"""Has ZeRO-3 order its streams on the device, where it would make the host wait for them.

It gathers on one stream and reduces on another. A host that waits for those cannot queue the next kernels meanwhile.
"""

import sys
from collections import deque
from typing import Any

from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

_BLOCKS_AHEAD = 2
"""How many blocks' work the device still has queued when the host waits for it."""


def order_on_device(zero: Any) -> None:
    accelerator = get_accelerator()
    if accelerator.is_synchronized_device():
        return

    class Reducing(accelerator.Stream):  # type: ignore[misc, name-defined]
        def synchronize(self) -> None:
            accelerator.current_stream().wait_stream(self)

    if not zero.offload_optimizer:  # With offload, it is the host that reads the gradients.
        own = zero.reduce_and_partition_stream
        names = ("stream_id", "device_index", "device_type")
        zero.reduce_and_partition_stream = Reducing(**{name: getattr(own, name) for name in names})

    def post_step(timers: Any, original: Any = zero._post_step) -> None:
        # It would gather these one by one, and then wait for the whole device.
        persistent, zero.persistent_parameters = zero.persistent_parameters, []
        original(timers)
        zero.persistent_parameters = persistent
        if released := [x for x in persistent if x.ds_status == ZeroParamStatus.NOT_AVAILABLE]:
            released[0].all_gather_coalesced(released).wait()
        # Nothing else keeps the next gather from reading weights that the optimizer is still writing.
        updated = accelerator.Event()
        updated.record(accelerator.current_stream())
        zero.parameter_offload.get_param_coordinator().wait_for_external_allgather_dependencies([updated])

    zero._post_step = post_step
    _throttle_by_block(zero.parameter_offload.get_param_coordinator(), accelerator)


def _throttle_by_block(coordinator: Any, accelerator: Any) -> None:
    """A host that ran ahead without limit would allocate all blocks at once.

    DeepSpeed's limit is two parameters, so it would wait for each, and for the very block that is to run next.
    """
    fetched = deque[Any]()

    def fetch(block: Any, forward: bool, original: Any = coordinator.fetch_sub_module) -> None:
        if len(fetched) > _BLOCKS_AHEAD and not (oldest := fetched.popleft()).query():
            oldest.synchronize()
        original(block, forward=forward)
        fetched.append(accelerator.Event())
        fetched[-1].record(accelerator.current_stream())

    coordinator._PartitionedParameterCoordinator__max_ongoing_fetch_events = sys.maxsize
    coordinator.fetch_sub_module = fetch
