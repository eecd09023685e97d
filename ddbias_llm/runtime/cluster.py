"""Work on a Ray cluster: joining one, starting one that stays on this machine, and handing it tasks with Ray Data."""

import logging
import os
import pickle
import platform
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest.mock import patch

from ddbias_llm.errors import InputError, first_line, warn

LOCAL = "local"
LOOPBACK = "127.0.0.1"
MAX_CPUS_FOR_A_MODEL = 8  # Each worker holds a copy of the model, and further threads gain little.
STORE_BYTES = 100_000_000  # Only tasks and diagnostics go through Ray's store of objects.

# Without these, Ray reports its usage, and finds its address by a socket toward a public one and listens there.
PRIVATE_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
USUAL_PRIORITY = {"RAY_worker_niceness": "0"}  # Ray would lower that of its workers, which starve on a busy machine.
PRIVATE_NODE = {
    "include_dashboard": False,
    "resources": {"TPU": 0},  # Where Ray finds a TPU, it asks the cloud's metadata server about it.
    "object_store_memory": STORE_BYTES,
}


class Needs(NamedTuple):
    """What one worker runs."""

    local_model: bool
    device: str | None
    cpus: int | None  # if the user chose


def check_address(address: str) -> None:
    """Refuse, before any long work, an address that cannot serve or an install without Ray."""
    if find_spec("ray") is None:
        raise InputError("--ray needs Ray Data. Install the extra [ray], or run `pip install 'ray[data]'`.")
    if "://" in address or not address.strip():
        raise InputError(
            f"--ray takes {LOCAL}, auto or the head's HOST:PORT, and not {address!r}. Run the command on a node of the "
            "cluster, or through `ray job submit`."
        )


@contextmanager
def on_loopback() -> Iterator[None]:
    """Keep the nodes that start in this block from listening on, or reaching for, any other address.

    Even without a dashboard and with usage reports off, Ray's API server asks three clouds' metadata servers where it
    runs, and its autoscaler may serve metrics. Ray has no switch for those two, so they are not started. If Ray
    renames either, this fails before a node is up.
    """
    # Other users of this machine must not be able to run code on the cluster.
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    with patch.dict(os.environ, PRIVATE_ENVIRONMENT | USUAL_PRIORITY | token):
        from ray._private import node, ray_constants

        with (
            patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # in case Ray was imported earlier
            patch.object(node.Node, "start_api_server"),
            patch.object(node.Node, "start_monitor"),
        ):
            yield


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Join the cluster at an address, or start one on this machine, for as long as the block lasts."""
    with ExitStack() as stack:
        options: dict[str, Any] = {}
        if address == LOCAL:
            stack.enter_context(on_loopback())
            options = {**PRIVATE_NODE, "_node_ip_address": LOOPBACK}
        import ray

        stack.callback(ray.shutdown)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(f"Cannot use the Ray cluster {address!r}: {first_line(error)}") from error
        yield


def plan(nodes: Sequence[dict[str, float]], needs: Needs) -> tuple[int, dict[str, int]]:
    """Return how many workers fit on nodes with these resources, and what each reserves.

    A local model gets a GPU for each worker if there are any, and else several CPUs.

    >>> plan([{"CPU": 16}, {"CPU": 32}], Needs(local_model=True, device=None, cpus=None))
    (6, {'num_cpus': 8, 'num_gpus': 0})
    """
    sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes if node.get("CPU", 0) >= 1]
    may_use_gpus = needs.local_model and needs.device != "cpu"
    if may_use_gpus and ((needs.device or "").startswith("cuda") or any(gpus for _, gpus in sizes)):
        each = needs.cpus or 1
        count, reserved = sum(min(cpus // each, gpus) for cpus, gpus in sizes), {"num_cpus": each, "num_gpus": 1}
    else:
        smallest = min((cpus for cpus, _ in sizes), default=1)
        each = needs.cpus or (min(smallest, MAX_CPUS_FOR_A_MODEL) if needs.local_model else 1)
        count, reserved = sum(cpus // each for cpus, _ in sizes), {"num_cpus": each, "num_gpus": 0}
    if not count:
        raise InputError(
            f"No running node of the cluster has room for a worker, which needs {reserved['num_cpus']} of its CPUs"
            f"{' and a GPU' * reserved['num_gpus']}. Start such a node, or change --ray-cpus or --device."
        )
    return count, reserved


def in_any_order(work: Callable[[Any], Any], tasks: Sequence[Any], needs: Needs) -> Iterator[Any]:
    """Yield the result of `work` on each task. A task whose worker dies runs again, so it must be safe to repeat."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1  # One file may take a large model hours.
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    count, reserved = plan(nodes, needs)
    if needs.local_model and not reserved["num_gpus"] and any(node.get("GPU") for node in nodes):
        warn("The model runs on CPUs, as its precision or --device asks. --device cuda would use the cluster's GPUs.")
    queue = ray.data.from_items([{"task": pickle.dumps(task)} for task in tasks], override_num_blocks=len(tasks))
    outcomes = queue.map_batches(
        _Worker,
        fn_constructor_args=[work],
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(size=min(count, len(tasks))),
        **reserved,
    )
    try:
        for batch in outcomes.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for outcome in map(pickle.loads, batch["outcome"].to_pylist()):
                if isinstance(outcome, Exception):
                    raise outcome
                yield outcome
    except ray.exceptions.RayActorError as error:
        raise ChildProcessError(
            "A worker of the cluster could not start, perhaps for lack of memory. Every node needs this "
            f"release of ddbias-llm. The finished files are kept. Ray says: {first_line(error)}"
        ) from error


class _Worker:
    """Lives as long as its process. A user's mistake goes back as a value, which Ray leaves without a traceback."""

    def __init__(self, work: Callable[[Any], Any]) -> None:
        self._work = work

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        (task,) = batch["task"]
        try:
            outcome = self._work(pickle.loads(task))
        except (InputError, OSError) as error:
            outcome = InputError(f"On {platform.node()}: {error}")
        return {"outcome": [pickle.dumps(outcome)]}
