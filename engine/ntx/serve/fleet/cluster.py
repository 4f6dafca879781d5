"""The replicas as a Ray Serve deployment. Placing, routing and restarting them is all Ray's work."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncGenerator, Iterator
from typing import Any
from urllib.parse import urlsplit

import ray
from prometheus_client.core import Metric
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy, RequestRouterConfig
from ray.serve.exceptions import RayServeException

from ntx.errors import NtxError, UsageError
from ntx.plan.settings import MAX_REPLICAS, ServerSettings
from ntx.serve.fleet.gateway import ReplicaLostError
from ntx.serve.fleet.places import FillEveryPlace, count_places
from ntx.serve.fleet.replica import Assemble, Call, Replica
from ntx.serve.local import Events, Reply

_NAME = "ntx"
# Its public name, in ray.serve.llm, imports the libraries of Ray's own model server.
_ROUTER = (
    "ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router.PrefixCacheAffinityRouter"
)
_REMEMBERED_CHARACTERS = 4_000_000  # of prompts, for each replica
_HEALTH_SECONDS = 2
_ASKING_SECONDS = 10


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    _require_listener(address)
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, RayError) as error:
        raise NtxError(
            f"Cannot join the Ray cluster at {address}: {error} Run this on one of its nodes, with the "
            "cluster's RAY_AUTH_MODE and RAY_AUTH_TOKEN_PATH."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def _require_listener(address: str) -> None:
    """Ray itself keeps trying for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.path:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _ASKING_SECONDS).close()
    except ValueError:
        raise UsageError(f"--address takes the Ray head's HOST:PORT, not {address!r}.") from None
    except OSError as error:
        raise NtxError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. Start one with the ntx_fleet "
            "role or `ray start --head`, or give --address."
        ) from None


class _NamedReplica(Replica):
    async def named_metrics(self) -> tuple[str, list[Metric]]:
        return serve.get_replica_context().replica_tag, await self.metrics()


class Cluster:
    """Implements the gateway's Replicas."""

    def __init__(
        self, assemble: Assemble, replicas: int | None, on_gpus: bool, settings: ServerSettings
    ) -> None:
        """Without `replicas`, their number follows the cluster."""
        self._replicas, self._on_gpus = replicas, on_gpus
        self.wanted = replicas or max(1, count_places(on_gpus))
        self.running = 0
        imbalance = settings.parallel // 4  # that a cached prefix is worth
        routing = {
            "imbalanced_threshold": imbalance,
            "do_eviction": True,
            "eviction_threshold_chars": _REMEMBERED_CHARACTERS,
            "eviction_target_chars": _REMEMBERED_CHARACTERS * 9 // 10,
        }
        scaling = AutoscalingConfig(
            min_replicas=replicas or 1,
            initial_replicas=self.wanted,
            max_replicas=replicas or MAX_REPLICAS,
            upscale_delay_s=0,
            policy=AutoscalingPolicy(policy_function=FillEveryPlace, policy_kwargs={"on_gpus": on_gpus}),
        )
        deployment = serve.deployment(
            _NamedReplica,
            name="replica",
            autoscaling_config=scaling,
            ray_actor_options={"num_gpus": int(on_gpus), "num_cpus": 0},
            max_replicas_per_node=None if on_gpus or replicas else 1,
            # The router waits for a replica that is full, so none may be while another has room to run more.
            max_ongoing_requests=settings.parallel + min(imbalance + 1, settings.max_queue),
            request_router_config=RequestRouterConfig(
                request_router_class=_ROUTER, request_router_kwargs=routing
            ),
            health_check_period_s=_HEALTH_SECONDS,
            max_constructor_retry_count=2,
        )
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        # Ray's own HTTP proxy would let in anyone, without the key.
        serve.start(proxy_location="Disabled", logging_config=quiet)
        target = serve.RunTarget(deployment.bind(assemble), _NAME, route_prefix=None, logging_config=quiet)
        (self._handle,) = serve.run_many([target], wait_for_applications_running=False)

    def tend(self) -> None:
        """Counts the replicas. Raises if they cannot start, or the cluster is gone."""
        try:
            application = serve.status().applications.get(_NAME)
            self.wanted = self._replicas or max(1, count_places(self._on_gpus))
        except (RayError, RayServeException) as error:
            raise NtxError(f"The Ray cluster no longer answers: {error}") from None
        if application is None:
            raise NtxError("The replicas have been taken off the Ray cluster. Start `ntx fleet` again.")
        deployments = application.deployments.values()
        self.running = sum(each.replica_states.get("RUNNING", 0) for each in deployments)
        if application.status == "DEPLOY_FAILED" and not self.running:
            causes = " ".join(each.message for each in deployments) or application.message
            raise NtxError(f"No replica could start. {causes.strip().splitlines()[-1]}")

    def close(self) -> None:
        with contextlib.suppress(RayError, RayServeException, TimeoutError):
            serve.delete(_NAME)

    async def answer(self, call: Call) -> AsyncGenerator[Reply | Events, None]:
        parts = None
        try:
            parts = self._handle.options(method_name="answer", stream=True).remote(call)
            async for part in parts:
                yield part
            parts = None
        except (RayError, RayServeException) as error:
            raise ReplicaLostError from error
        finally:
            if parts is not None:
                parts.cancel()

    async def look_up(self, path: str) -> Reply | None:
        return next(iter(await self._ask_all("look_up", path)), None)

    async def metrics(self) -> dict[str, list[Metric]]:
        return dict(await self._ask_all("named_metrics"))

    async def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        """This passes the queue of requests. Replicas that fail are left out."""
        if not self.running:
            return []
        try:
            async with asyncio.timeout(_ASKING_SECONDS):
                answers = await self._handle.broadcast(method, *arguments).results_async(
                    return_exceptions=True
                )
        except (TimeoutError, RayError, RayServeException):
            return []
        return [answer for answer in answers if not isinstance(answer, BaseException)]
