"""The executor that runs blocks on a pool of Ray actors, and training on Ray Train."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from wsod.errors import WsodError
from wsod.runtime.capacity import ResourceAllocation, allocate_resources
from wsod.runtime.cluster import connect_ray
from wsod.runtime.limits import MAX_RETRIES, limit_threads
from wsod.stages.executor import LocalExecutor, catch_input_error
from wsod.structures.executor import WorkerGroup

ACTORS_PER_GPU = 4  # one actor cannot decode and store fast enough to saturate a GPU
SCHEDULING_TIMEOUT = 900  # seconds without any running actor


class BlockActor:
    """Keeps its current task, and whatever that has loaded, from block to block."""

    def __init__(self, cpus: float) -> None:
        limit_threads(cpus)
        self.load_task: Callable[[ray.ObjectRef], Any] = lru_cache(1)(ray.get)

    def check_ready(self) -> None:
        """Return once the actor has been scheduled and has started."""

    def run_block(self, task_refs: list[ray.ObjectRef], block: Any) -> Any:
        """The reference comes in a list, so that Ray does not deserialize it for every call."""
        return catch_input_error(self.load_task(task_refs[0]), block)


class RayExecutor(LocalExecutor):
    """Ray and the actors start when there is work, and serve one stage after another."""

    def __init__(self, stack: ExitStack, address: str | None, workers: int | None) -> None:
        """Closing ``stack`` stops whatever was started. ``workers`` applies to training."""
        self.stack, self.address, self.workers = stack, address, workers
        self.is_private = not (address or os.environ.get("RAY_ADDRESS") or ray.is_initialized())
        self.allocation: ResourceAllocation | None = None
        self.actors: list[Any] = []

    def reserve_cluster(self) -> None:
        """Connect to Ray if necessary, and free the resources that this executor's actors hold."""
        self.stack.enter_context(connect_ray(self.address))
        self.stack.callback(self._release_actors)
        self._release_actors()

    def _release_actors(self) -> None:
        while self.actors:
            ray.kill(self.actors.pop())

    def allocate_workers(self, max_workers: int, is_short: bool) -> WorkerGroup | None:
        if is_short and self.is_private and not self.workers:
            return None
        from wsod.runtime.workers import run_workers  # actors do not need to import Ray Train

        self.reserve_cluster()
        return partial(
            run_workers, allocate_resources(self.workers, gpu=True, max_workers=max_workers)
        )

    def call_on_worker[Result](self, function: Callable[[], Result]) -> Result:
        if self.is_private:  # its actors run on this machine
            return function()
        [(_, result)] = self.run_blocks("probe", lambda _: function(), [None], gpu=True)
        return result

    def run_blocks(
        self, name: str, task: Callable[[Any], Any], blocks: Sequence[Any], gpu: bool
    ) -> Iterator[tuple[Any, Any]]:
        """Only an actor that has started gets a block, so no block waits for a missing node."""
        if not self.actors:
            self.reserve_cluster()
        allocation = allocate_resources(gpu=gpu, workers_per_gpu=ACTORS_PER_GPU)
        if allocation != self.allocation:
            self._release_actors()
        self.allocation = allocation
        actor_class = ray.remote(num_cpus=allocation.cpus, num_gpus=allocation.gpus)(BlockActor)
        task_refs, queue = [ray.put(task)], list(reversed(range(len(blocks))))
        remaining_count, actor_count = len(blocks), min(len(blocks), allocation.workers)
        # Each call's actor and block index. The index is None for a readiness check.
        calls: dict[ray.ObjectRef, tuple[Any, int | None]] = {
            actor.check_ready.remote(): (actor, None) for actor in self.actors
        }
        idle: list[Any] = []
        failures: Counter[int | None] = Counter()
        while remaining_count:
            while len(self.actors) < actor_count:
                self.actors.append(actor_class.remote(allocation.cpus))
                actor = self.actors[-1]
                calls[actor.check_ready.remote()] = actor, None
            while queue and idle:
                actor, next_index = idle.pop(), queue.pop()
                calls[actor.run_block.remote(task_refs, blocks[next_index])] = actor, next_index
            is_running = len(queue) < remaining_count
            done, _ = ray.wait(list(calls), timeout=None if is_running else SCHEDULING_TIMEOUT)
            if not done:
                raise WsodError(
                    f"cannot schedule an actor with {allocation.resources} for stage '{name}' "
                    f"within timeout={SCHEDULING_TIMEOUT} s"
                )
            actor, index = calls.pop(done[0])
            try:
                result = ray.get(done[0])
            except RayError as error:
                failures[index] += 1
                if failures[index] > MAX_RETRIES * (len(self.actors) if index is None else 1):
                    if isinstance(error, RayTaskError):
                        raise
                    raise WsodError(f"stage '{name}' keeps losing its actors: {error}") from error
                if index is not None:
                    queue.append(index)
                ray.kill(actor)
                self.actors.remove(actor)
                continue
            idle.append(actor)
            if index is not None:
                remaining_count -= 1
                yield blocks[index], result
