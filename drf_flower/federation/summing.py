"""A site's side of the sums in one run: on what terms it takes part, and what it remembers."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from drf_flower.compiled import Array
from drf_flower.federation.policy import LEAST_MASKED_SITES
from drf_flower.federation.protocol import (
    Ask,
    Refused,
    Sealed,
    SealedPart,
    SumKey,
    Sums,
)
from drf_flower.federation.secure_sums import Peers


class _Pending(msgspec.Struct):
    """A sealed sum that the site has sent its part of, and whose total comes with the next ask."""

    layout: list[tuple[str, int]]
    transcript: bytes


class Summing(msgspec.Struct, dict=True):
    """The state of the sums.

    Args:
        name: The site's.
        private_key: Its key for this run.
        keys: All sites' keys, as the first sum listed them. Empty if sums are not masked.
        pending: The last step, if it was a sealed sum.
    """

    name: str
    private_key: bytes
    keys: dict[str, SumKey] | None = None
    pending: _Pending | None = None

    def join(self, ask: Ask[Any], check_keys: Callable[[dict[str, SumKey]], None]) -> None:
        """Take part in the sum of `ask`. The first sum's keys must pass `check_keys`, and stay."""
        if self.keys is None:
            check_keys(ask.peers)
            self.keys = ask.peers
        if self.keys != ask.peers:
            raise Refused("the set of sites changed during the run")

    def _peers(self) -> Peers:
        if "peers" not in vars(self):  # a key exchange with every site is worth keeping
            keys = {site: signed.key for site, signed in (self.keys or {}).items()}
            vars(self)["peers"] = Peers(self.name, self.private_key, keys)
        peers: Peers = vars(self)["peers"]
        return peers

    def send(self, ask: Ask[Any], reply: Sums, transcript: bytes) -> Sums | SealedPart:
        """The site's `reply` to `ask`, which ends `transcript`, as it may leave."""
        sealed, vectors = isinstance(ask.request, Sealed), list(reply.vectors)
        if sealed:
            self.pending = _Pending([(v.dtype.str, len(v)) for v in vectors], transcript)
        if not self.keys:
            return reply
        self._peers().mask(vectors, transcript)
        if sealed:
            return self._peers().seal(vectors, transcript)
        return msgspec.structs.replace(reply, vectors=tuple(vectors))

    def receive(self, ask: Ask[Any]) -> list[Array] | None:
        """The total that `ask` brings, if the step before it was a sealed sum."""
        pending, self.pending = self.pending, None
        if pending is None:
            return None
        layout = [(np.dtype(dtype), length) for dtype, length in pending.layout]
        if self.keys:
            return self._peers().add_sealed(ask.sealed_parts, layout, pending.transcript)
        if not ask.plain_total or [(v.dtype, len(v)) for v in ask.plain_total.vectors] != layout:
            raise Refused("the request lacks the total of the last sum")
        return list(ask.plain_total.vectors)


def require_enough_sites(keys: dict[str, SumKey]) -> None:
    """Refuse sums among so few `keys` that a site could subtract its way to another's part."""
    if len(keys) < LEAST_MASKED_SITES:
        raise Refused(
            f"it needs secure sums over at least {LEAST_MASKED_SITES} sites. With fewer, use a "
            "merge such as rf_s_dts_wa, or have the sites accept learning each other's counts"
        )
