"""EIP-712 signatures over actions, on libsecp256k1, with the constant hashes computed once."""

from functools import lru_cache
from typing import Any, Literal

import msgspec
from btclib_secp256k1 import keys, recovery
from sha3 import keccak_256

from gateway.protocol.actions import Action, BadRequestError, Envelope, Signature

Source = Literal["a", "b"]  # mainnet, anything else
SOURCES: tuple[Source, ...] = ("b", "a")


def keccak(data: bytes) -> bytes:
    digest: bytes = keccak_256(data).digest()
    return digest


_DOMAIN = b"\x19\x01" + keccak(
    keccak(b"EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)")
    + keccak(b"Exchange")
    + keccak(b"1")
    + (1337).to_bytes(32)
    + bytes(32)
)
_AGENT_PREFIX = {
    source: keccak(b"Agent(string source,bytes32 connectionId)") + keccak(source.encode())
    for source in SOURCES
}
# The fields that each user-signed action signs, after `hyperliquidChain`.
_USER_SIGNED = {
    "approveAgent": ("ApproveAgent", "address agentAddress,string agentName,uint64 nonce"),
    "approveBuilderFee": ("ApproveBuilderFee", "string maxFeeRate,address builder,uint64 nonce"),
    "usdSend": ("UsdSend", "string destination,string amount,uint64 time"),
    "withdraw3": ("Withdraw", "string destination,string amount,uint64 time"),
    "spotSend": ("SpotSend", "string destination,string token,string amount,uint64 time"),
    "usdClassTransfer": ("UsdClassTransfer", "string amount,bool toPerp,uint64 nonce"),
    "userSetAbstraction": ("UserSetAbstraction", "address user,string abstraction,uint64 nonce"),
    "sendAsset": (
        "SendAsset",
        "string destination,string sourceDex,string destinationDex,string token,string amount,"
        "string fromSubAccount,uint64 nonce",
    ),
}
_pack = msgspec.msgpack.Encoder().encode


def hash_action(action: Action, nonce: int, vault: str | None, expires_ms: int | None) -> bytes:
    """Return the `connectionId`, which identifies a request regardless of JSON formatting."""
    try:
        data = _pack(action) + nonce.to_bytes(8)
    except (OverflowError, RecursionError) as error:
        raise BadRequestError(f"the action cannot be hashed: {error}") from None
    data += b"\x00" if vault is None else b"\x01" + bytes.fromhex(vault[-40:])
    if expires_ms is not None:
        data += b"\x00" + expires_ms.to_bytes(8)
    return keccak(data)


def hash_envelope(envelope: Envelope) -> bytes:
    return hash_action(
        envelope.action, envelope.nonce, envelope.vault_address, envelope.expires_after
    )


def compute_l1_digest(connection_id: bytes, source: Source) -> bytes:
    return keccak(_DOMAIN + keccak(_AGENT_PREFIX[source] + connection_id))


def is_user_signed(action: Action) -> bool:
    return isinstance(action, dict) and "signatureChainId" in action


def build_user_typed_data(action: dict[str, Any]) -> dict[str, Any]:
    """Return the EIP-712 message of a user-signed action, in a browser wallet's format."""
    name, fields = _USER_SIGNED[action["type"]]
    members = [member.split() for member in f"string hyperliquidChain,{fields}".split(",")]
    primary = f"HyperliquidTransaction:{name}"
    return {
        "domain": {
            "name": "HyperliquidSignTransaction",
            "version": "1",
            "chainId": int(action["signatureChainId"], 16),
            "verifyingContract": "0x" + "00" * 20,
        },
        "types": {primary: [{"name": key, "type": kind} for kind, key in members]},
        "primaryType": primary,
        # An unnamed agent is signed with an empty name, which is then left out of the action.
        "message": {key: ({"agentName": ""} | action)[key] for _, key in members},
    }


def compute_user_digest(action: dict[str, Any]) -> bytes:
    from eth_account.messages import encode_typed_data  # slow to import, and rarely needed

    try:
        message = encode_typed_data(full_message=build_user_typed_data(action))
    except Exception as error:  # the encoder has no common base for its errors
        raise BadRequestError(
            f"not a user-signed action that can be read: {error!r:.120}"
        ) from None
    return keccak(b"\x19" + message.version + message.header + message.body)


def recover_signer(digest: bytes, signature: Signature) -> str:
    """Return the lower-case address that signed `digest`."""
    compact = int(signature.r, 16).to_bytes(32) + int(signature.s, 16).to_bytes(32)
    try:
        public_key = recovery.recover(digest, compact, signature.v - 27, compressed=False)
    except ValueError:
        raise BadRequestError("the signature is not a valid secp256k1 signature") from None
    return _derive_address(public_key)


@lru_cache(maxsize=1024)
def _derive_address(uncompressed_public_key: bytes) -> str:
    return "0x" + keccak(uncompressed_public_key[1:])[12:].hex()


class Wallet:
    """A private key that can sign, and cannot be printed, copied or pickled."""

    __slots__ = ("_key", "address")

    def __init__(self, secret: bytes) -> None:
        self._key = secret
        self.address = _derive_address(keys.pubkey_from_prvkey(secret, compressed=False))

    def __repr__(self) -> str:
        return f"Wallet({self.address})"

    def __reduce__(self) -> str:
        raise TypeError("a wallet cannot be serialised")

    def sign_digest(self, digest: bytes) -> Signature:
        # The exchange verifies every signature; `verify=True` would triple the signing time.
        compact, recovery_id = recovery.sign(digest, self._key, verify=False)
        return Signature(
            "0x" + compact[:32].hex(), "0x" + compact[32:].hex(), 28 if recovery_id else 27
        )

    def sign(
        self,
        action: Action,
        nonce: int,
        source: Source,
        vault: str | None = None,
        expires_ms: int | None = None,
    ) -> bytes:
        """Return the JSON body to post to /exchange."""
        digest = compute_l1_digest(hash_action(action, nonce, vault, expires_ms), source)
        envelope = Envelope(action, nonce, self.sign_digest(digest), vault, expires_ms)
        return msgspec.json.encode(envelope)
