"""The certificate authority, and how it is replaced without a moment of distrust.

1. When the signer grows old, a successor is made, and both go into the bundle that clients trust.
2. Once that bundle has been published for a day, the successor signs and servers are issued anew.
3. The old signer's key is dropped then, and its certificate leaves the bundle when it expires.
"""

from datetime import datetime, timedelta
from typing import NamedTuple, Self

from cryptography import x509

from gpusleuth_operator.credentials.certificates import Pair, certificates_in, new_authority, pem

OVERLAP = timedelta(days=1)
_PUBLISHED = "next.published"


class Authority(NamedTuple):
    signer: Pair
    successor: Pair | None
    published_at: datetime | None  # Since when clients have been given the successor.
    trusted: tuple[x509.Certificate, ...]

    @classmethod
    def advanced(cls, data: dict[str, bytes], now: datetime) -> Self:
        """From what its Secret holds, which may be nothing, to what it should be now."""
        signer, successor = (_unexpired(Pair.read(data, stem), now) for stem in ("tls", "next"))
        published_at = _time(data.get(_PUBLISHED, b"")) if successor else None
        if signer is None or (published_at and now - published_at >= OVERLAP):
            signer, successor, published_at = successor or new_authority(now), None, None
        if successor is None and signer.is_due(now):
            successor = new_authority(now)
        earlier = (
            c for c in certificates_in(data.get("ca.crt", b"")) if now < c.not_valid_after_utc
        )
        current = (pair.certificate for pair in (signer, successor) if pair)
        return cls(signer, successor, published_at, tuple(dict.fromkeys((*earlier, *current))))

    @property
    def bundle(self) -> bytes:
        return pem(self.trusted)

    def data(self) -> dict[str, bytes]:
        data = {**self.signer.data("tls"), "ca.crt": self.bundle}
        if self.successor:
            data |= self.successor.data("next")
        if self.published_at:
            data[_PUBLISHED] = self.published_at.isoformat().encode()
        return data


def _unexpired(pair: Pair | None, now: datetime) -> Pair | None:
    return pair if pair and not pair.has_expired(now) else None


def _time(text: bytes) -> datetime | None:
    try:
        return datetime.fromisoformat(text.decode()).astimezone()
    except ValueError:
        return None
