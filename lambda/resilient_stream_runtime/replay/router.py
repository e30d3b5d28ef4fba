"""Creates the components of one invocation of the replay function, and routes its request to them."""

from dataclasses import dataclass
from typing import Any, assert_never

from ..ports import Deployment, FailureSource
from ..settings import SUPPLY_QUALIFIER, ReplaySettings
from ..store import Owner
from ..wiring import Dependencies
from . import requests
from .commands.erasure import Eraser
from .commands.pause import set_paused
from .commands.runner import CommandRunner
from .intake.ingester import Ingester
from .invoker import ReplayInvoker
from .live_concurrency import LiveConcurrency
from .redelivery.config_migration import DeploymentState
from .redelivery.reconciler import ItemReconciler
from .redelivery.replayer import SequenceReplayer
from .resync import ResyncRunner
from .scheduler.automatic_replay import AutomaticReplay
from .scheduler.scheduled_run import ScheduledRun
from .stream_redelivery.runner import RedeliveryRunner
from .stream_redelivery.scanner import StreamScanner


@dataclass
class RequestRouter:
    settings: ReplaySettings
    dependencies: Dependencies
    failures: FailureSource
    deployment: Deployment

    def __post_init__(self) -> None:
        self._live_concurrency = LiveConcurrency(self.deployment, self.dependencies.clock, self.dependencies.telemetry)

    def handle(self, event: Any, remaining_seconds: float, *, may_supply_records: bool = False) -> dict[str, Any]:
        request = requests.parse_request(event)
        if isinstance(request, requests.SupplyRequest) and not may_supply_records:
            record_count = len(request.records) if isinstance(request, requests.SupplyRecords) else 1
            telemetry = self.dependencies.telemetry
            telemetry.log("WARNING", "refused supplied records", by=request.caller, records=record_count)
            raise PermissionError(
                f"Records can be supplied only with the qualifier {SUPPLY_QUALIFIER}, which the construct's "
                "grant_supply_records(role) allows. Use the `resilient-stream` command of the release that is deployed."
            )
        if self.settings.is_store_external or isinstance(request, requests.Scheduled):
            owner = Owner(self.settings.name, self.settings.mapping_id, self.settings.relay, self.settings.stream_arn)
            self.dependencies.store.ownership.claim(owner, self._may_replace, self.deployment.read_relay_update_time)
        if isinstance(request, requests.DescribeFunction):
            return {"updated_at": self.deployment.read_function_update_time()}
        return self._route(request, remaining_seconds)

    def _may_replace(self, owner: Owner) -> bool:
        """The consumer that created a store owns it for as long as its mapping exists. Then another can claim it."""
        if self.settings.is_store_external:
            return not self.deployment.has_mapping(owner.mapping_id)
        return self.deployment.has_mapping(self.settings.mapping_id)

    def _route(self, request: requests.Work, remaining_seconds: float) -> dict[str, Any]:
        settings, failures, deployment = self.settings, self.failures, self.deployment
        clock, telemetry, store, table, function, item_filter = self.dependencies
        rate = getattr(request, "rate", None)
        invoker_arguments = settings, function, self._live_concurrency, store, clock, telemetry, remaining_seconds, rate
        invoker = ReplayInvoker(*invoker_arguments, ignores_pause=isinstance(request, requests.Command))
        deployment_state = DeploymentState(settings, deployment, store, table, clock, telemetry)
        reconciler = ItemReconciler(invoker, table, item_filter, clock, settings.stream_arn)
        replayer = SequenceReplayer(settings, invoker, reconciler, deployment_state, store, table, telemetry)
        ingester = Ingester(settings, invoker, failures, deployment, store, table, clock, telemetry)
        resync = ResyncRunner(settings, invoker, reconciler, deployment, store, table, item_filter, clock, telemetry)
        eraser = Eraser(replayer, deployment_state, store, table, item_filter)
        commands = CommandRunner(invoker, replayer, eraser, failures, store, table, telemetry)
        scanner = StreamScanner(failures, deployment, table, item_filter, clock)
        redelivery = RedeliveryRunner(settings, invoker, scanner, deployment_state, store, table, clock, telemetry)
        replay_arguments = settings, invoker, replayer, deployment, store, clock, telemetry
        match request:
            case requests.IngestMessages():
                response = ingester.ingest_messages(request.messages)
                if request.starts_replay:
                    AutomaticReplay(*replay_arguments, is_scheduled=False).run_and_log_errors()
                return response
            case requests.Scheduled():
                with AutomaticReplay(*replay_arguments, is_scheduled=True) as replay:
                    response = ScheduledRun(
                        settings, invoker, replayer, ingester, redelivery, replay, store, clock, telemetry
                    ).run()
                    if response["backlog"] and settings.relay:
                        deployment_state.record_guard()
                    return response
            case requests.ReplayNow() | requests.ReplaceRecord() | requests.Discard() | requests.DiscardWhileFailing():
                response = commands.run(request)
            case requests.SupplyRecords():
                response = ingester.ingest_supplied(request)
            case requests.Pause() | requests.Resume():
                return set_paused(request, invoker, deployment_state, store, telemetry)
            case requests.PreviewRedelivery() | requests.StartRedelivery() | requests.ContinueRedelivery():
                return redelivery.handle(request)
            case requests.PlanResync() | requests.ResyncStep() | requests.FinishResync():
                return resync.handle(request)
            case _:
                assert_never(request)
        store.backlog.mark_outdated(clock.now())
        return response
