"""The operations with which the user inspects runs."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from osorch.contracts import limits
from osorch.contracts.execution import Cell
from osorch.contracts.operations import supervision as requests
from osorch.contracts.operations.table import Caller
from osorch.contracts.results import TERMINAL, Events, Node, RunSummary, SessionDetail, State, Tree
from osorch.contracts.transcript import Transcript
from osorch.service.artifact_service import ArtifactService
from osorch.service.outcomes import load_result
from osorch.service.pending_items import redact_record
from osorch.service.supervisor import AttemptSupervisor
from osorch.service.tree import SessionTree
from osorch.store.project import Store


@dataclass
class Views:
    store: Store
    tree: SessionTree
    artifacts: ArtifactService
    attempts: AttemptSupervisor

    async def list_runs(self, caller: Caller, request: requests.ListRuns) -> list[RunSummary]:
        sessions = self.store.sessions
        return [
            RunSummary(root=self._derive_state(root), states=sessions.count_descendants(root.id))
            for root in sessions.list_roots_with_work(request.limit)
        ]

    async def get_tree(self, caller: Caller, request: requests.GetTree) -> Tree:
        sessions, root_id = self.store.sessions, self.tree.get_session(request.root_id).root_id
        nodes = await self._poll_store(
            lambda: sessions.list_for_run(root_id, request.after), request.timeout
        )
        if nodes and nodes[0].id == root_id:
            depths = {node.id: node.depth for node in nodes}
            nodes += [
                replace(
                    self.tree.get_session(child_id),
                    parent_id=parent_id,
                    depth=depths[parent_id] + 1,
                    reused=True,
                )
                for parent_id, child_id in sessions.list_adoptions(root_id)
                if parent_id in depths and child_id not in depths
            ]
            nodes[0] = self._derive_state(nodes[0])
        pending = self.store.items.list_pending(root_id)
        return Tree(nodes=nodes, pending=pending, revision=self.store.events.cursor)

    def _derive_state(self, node: Node) -> Node:
        """A root has no lifecycle of its own: it runs while any descendant does."""
        unfinished = self.tree.unfinished.values()
        if node.parent_id or any(child.node.root_id == node.id for child in unfinished):
            return node
        return replace(node, state=State.COMPLETED)

    async def get_detail(self, caller: Caller, request: requests.Show) -> SessionDetail:
        store, node = self.store, self.tree.resolve_reference(caller, request.session)
        spec = store.sessions.get_spec(node.id) if node.parent_id else None
        attempt = self.attempts.current.get(node.id) if node.state not in TERMINAL else None
        kernel = store.transcripts.find_last_kernel(node.id)
        request_data = spec.request.model_dump(exclude_defaults=True) if spec else None
        return SessionDetail(
            node=self._derive_state(node),
            result=load_result(store, caller, node) if spec else None,
            request=redact_record(store, request_data),
            inputs=self.artifacts.list_inputs(node),
            capabilities=node.capabilities or (spec.route.capabilities if spec else []),
            kernel=kernel,
            items=store.items.list_for_session(node.id),
            idle_seconds=time.time() - attempt.kernel.active_at if attempt else None,
        )

    async def read_transcript(self, caller: Caller, request: requests.ReadTranscript) -> Transcript:
        node = self.tree.resolve_reference(caller, request.session)
        transcripts, max_bytes = self.store.transcripts, limits.TRANSCRIPT_PAGE_BYTES
        entries = transcripts.read_page(
            node.id, request.start, request.limit, max_bytes, native=request.native
        )
        next_number = request.start + len(entries)
        attempt = self.attempts.current.get(node.id)
        running = attempt.kernel.running_cell if attempt else None
        return Transcript(
            entries=entries,
            next=next_number,
            more=next_number < transcripts.count_entries(node.id),
            running_cell=Cell(**redact_record(self.store, running)) if running else None,
        )

    async def read_events(self, caller: Caller, request: requests.ReadEvents) -> Events:
        log = self.store.events
        after = log.cursor if request.after is None else request.after
        events = await self._poll_store(
            lambda: log.list_after(after, request.root_id, request.limit), request.timeout
        )
        return Events(events=events, cursor=events[-1].id if events else after)

    async def _poll_store[T](self, query: Callable[[], list[T]], timeout: float) -> list[T]:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not (records := query()):
                    await self.store.database.wait_for_next_commit()
                return records
        return query()
