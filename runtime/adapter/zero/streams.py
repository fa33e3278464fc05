"""Has ZeRO-3 order its streams on the device, where it would make the host wait for them.

It gathers on one stream and reduces on another. A host that waits for those cannot queue the next kernels meanwhile.
"""

import sys
from collections import deque
from typing import Any

from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from dscc.runtime.adapter.overrides import Override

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
        Override.ZERO_3_REDUCE_STREAM.replace(zero, Reducing(**{name: getattr(own, name) for name in names}))

    def post_step(original: Any, timers: Any) -> None:
        with Override.ZERO_3_PERSISTENT.replaced(zero, []):
            original(timers)
        if released := [x for x in zero.persistent_parameters if x.ds_status == ZeroParamStatus.NOT_AVAILABLE]:
            released[0].all_gather_coalesced(released).wait()
        # Nothing else keeps the next gather from reading weights that the optimizer is still writing.
        updated = accelerator.Event()
        updated.record(accelerator.current_stream())
        zero.parameter_offload.get_param_coordinator().wait_for_external_allgather_dependencies([updated])

    Override.ZERO_3_POST_STEP.wrap(zero, post_step)
    _throttle_by_block(zero.parameter_offload.get_param_coordinator(), accelerator)


def _throttle_by_block(coordinator: Any, accelerator: Any) -> None:
    """Has the host wait for the device when it is `_BLOCKS_AHEAD`, which bounds the memory of gathered blocks."""
    fetched = deque[Any]()

    def fetch(original: Any, block: Any, forward: bool) -> None:
        if len(fetched) > _BLOCKS_AHEAD:
            oldest = fetched.popleft()
            if not oldest.query():
                oldest.synchronize()
        original(block, forward=forward)
        fetched.append(accelerator.Event())
        fetched[-1].record(accelerator.current_stream())

    Override.ZERO_3_FETCH_LIMIT.replace(coordinator, sys.maxsize)
    Override.ZERO_3_FETCH.wrap(coordinator, fetch)
