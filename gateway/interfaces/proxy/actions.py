"""Parses a signed action, authenticates its signer, and submits it to the order engine."""

import asyncio
from typing import Any

import msgspec

from gateway.common.errors import UserError
from gateway.custody.agent_registry import SUSPENDED_REFUSAL, Agent
from gateway.execution.wire_twap import execute_twap_request, is_gateway_twap
from gateway.interfaces.proxy.replies import render_reply
from gateway.model.rejection import Code, Refusal
from gateway.model.request import Request
from gateway.node.node import Node
from gateway.oms.idempotency import StoredResponse, build_refusal_response
from gateway.protocol import signing
from gateway.protocol.actions import (
    Action,
    BadRequestError,
    Envelope,
    get_action_type,
    normalize_address,
    parse_envelope,
)
from gateway.web.log_throttle import LogThrottle
from gateway.web.throttle import Throttles

# ccxt sends these at start-up, and the first before every order. They are always refused, so they
# are not worth a signature check, a ledger row or a warning.
UNSOLICITED_ACTIONS = frozenset({"approveBuilderFee", "setReferrer"})
MAX_RECORDED_BYTES = 1024
_ACCOUNT_STOPPED = Refusal(
    Code.OUTCOME_UNKNOWN,
    "the account stopped on this node before it could answer; check orders and positions",
)


class ActionHandler:
    def __init__(self, node: Node, log_throttle: LogThrottle, throttles: Throttles) -> None:
        self._node, self._throttles = node, throttles
        self._log_throttle = log_throttle
        self._sources = signing.SOURCES
        self._user_digest_lock = asyncio.Lock()

    async def handle_action(
        self, body: bytes, channel: str, *, is_forwarded: bool = False, may_queue: bool = True
    ) -> Any:
        """Return the reply to `body`, posted to `/exchange` or over a websocket.

        Return None if `is_forwarded` and this node does not own the account either.
        Without `may_queue`, a rejection skips the throttle, because an exit could be behind it.
        """
        try:
            envelope = parse_envelope(body)
            if (kind := get_action_type(envelope.action)) in UNSOLICITED_ACTIONS:
                detail = f"{kind} is never signed; trading works without it"
                return build_refusal_response(Refusal(Code.ACTION_NOT_ALLOWED, detail)).reply
            if signing.is_user_signed(envelope.action):
                # The general EIP-712 encoder is slow, and must not delay an exit.
                async with self._user_digest_lock:
                    request_hash = await asyncio.to_thread(
                        signing.compute_user_digest, envelope.action
                    )
                signer = self._find_signer(envelope, request_hash)
            else:
                request_hash = signing.hash_envelope(envelope)
                signer = self._find_l1_signer(envelope, request_hash)
        except BadRequestError as error:
            return await self.reject_request(Refusal(Code.BAD_REQUEST, str(error)), None, may_queue)
        if signer is None:
            detail = (
                "the signature is not from an active agent's client key, or not over this body; "
                "sign with the client_key that `backstay agent add` printed"
            )
            return await self.reject_request(Refusal(Code.UNKNOWN_CLIENT, detail), None, may_queue)
        if signer.is_suspended:
            return await self.reject_request(SUSPENDED_REFUSAL, signer, may_queue)
        if "trade" not in signer.scopes:
            detail = f"agent {signer.name} lacks the trade scope"
            return await self.reject_request(
                Refusal(Code.SCOPE_REQUIRED, detail), signer, may_queue
            )
        if (cluster := self._node.cluster) and not cluster.is_local(signer.account):
            if is_forwarded:
                return None
            if (reply := await cluster.forward_action(signer.account, body, channel)) is not None:
                return reply
        account = self._node.accounts.get(signer.account)
        if account is None:
            detail = f"the account {signer.account} has not started"
            return await self.reject_request(Refusal(Code.UNRECONCILED, detail), signer, may_queue)
        request = Request(
            caller=signer.caller,
            action=_truncate_action(envelope.action),
            key=f"{envelope.nonce}:{signer.client_address}:{request_hash.hex()}",
            channel=channel,
            signed_ms=envelope.nonce,
            expires_ms=envelope.expires_after,
            vault=envelope.vault_address and normalize_address(envelope.vault_address),
            cutoff_count=len(account.engine.state.runtime.entry_cutoffs),
        )
        is_before_restore = envelope.nonce < signer.min_nonce
        if is_before_restore and not await account.engine.has_seen_key(request.key):
            detail = (
                f"the nonce {envelope.nonce} is from before the database was restored, so this "
                "request may already have been executed; check orders and positions, and sign again"
            )
            return await self.reject_request(
                Refusal(Code.REQUEST_EXPIRED, detail), signer, may_queue
            )
        try:
            if is_gateway_twap(account.engine, request):
                answer = await self._submit_twap(account.name, request)
            else:
                answer = await account.engine.submit_once(request, render_reply)
        except asyncio.CancelledError:
            if not (account.engine.tasks.is_closed and (task := asyncio.current_task())):
                raise
            task.uncancel()
            return build_refusal_response(_ACCOUNT_STOPPED).reply
        if answer.refusal and may_queue:
            await self._throttles.rejection.wait()
        return answer.reply

    async def _submit_twap(self, account: str, request: Request) -> StoredResponse:
        try:
            services = self._node.services.get_services(account)
        except UserError as error:
            return build_refusal_response(Refusal(Code.LEDGER_UNAVAILABLE, str(error)))

        async def execute_and_render() -> StoredResponse:
            result = await execute_twap_request(services, request)
            reply = render_reply(request.action, result)
            return StoredResponse(reply, result.ledger_id, result.refusal)

        return await services.engine.run_once(
            request.key or "", request.caller.name, execute_and_render
        )

    async def reject_request(
        self, refusal: Refusal, agent: Agent | None = None, may_queue: bool = True
    ) -> Any:
        """Reject a request before the order engine, and therefore without a ledger row."""
        self._log_throttle.warn(f"request refused: {refusal.code}", refusal.detail, agent)
        if may_queue:
            await self._throttles.rejection.wait()
        return build_refusal_response(refusal).reply

    def _find_signer(self, envelope: Envelope, digest: bytes) -> Agent | None:
        return self._node.agents.find_by_client_address(
            signing.recover_signer(digest, envelope.signature)
        )

    def _find_l1_signer(self, envelope: Envelope, connection_id: bytes) -> Agent | None:
        """Clients disagree on the `source` value for a custom URL, so both are tried."""
        for source in self._sources:
            if agent := self._find_signer(
                envelope, signing.compute_l1_digest(connection_id, source)
            ):
                if source != self._sources[0]:
                    self._sources = self._sources[::-1]
                return agent
        return None


def _truncate_action(action: Action) -> Action:
    """An unknown action is refused and recorded; a padded one is recorded by its type alone."""
    if isinstance(action, dict) and len(msgspec.json.encode(action)) > MAX_RECORDED_BYTES:
        return {"type": action["type"]}
    return action
