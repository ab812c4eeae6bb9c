"""Every use of Ray's private API. Check each function when Ray is upgraded."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray._private import ray_constants
from ray._private.state import state

UNBOUNDED_NODE_COUNT = 256  # assumed for a node group that has no maximum


def list_autoscaler_resources() -> list[dict[str, float]]:
    """Return the resources of each node that the autoscaler reports it can start."""
    config = state.get_cluster_config()
    return [
        dict(group.resources)
        for group in (config.node_group_configs if config else ())
        for _ in range(UNBOUNDED_NODE_COUNT if group.max_count < 0 else group.max_count)
    ]


@contextmanager
def disable_ip_discovery() -> Iterator[None]:
    """Apply ``RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0``, which Ray reads only at import time."""
    previous, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = previous


def shorten_resource_reservations() -> None:
    """Make a stopped job's reservation of workers expire in 20 s, not in the default 3 minutes.

    This must run in Ray Train's controller process, which renews the reservation.
    """
    from ray.train.v2._internal.execution.scaling_policy import autoscaling_coordinator_client

    autoscaling_coordinator_client.AUTOSCALING_REQUESTS_INTERVAL_S = 5
    autoscaling_coordinator_client.AUTOSCALING_REQUESTS_EXPIRE_TIME_S = 20
