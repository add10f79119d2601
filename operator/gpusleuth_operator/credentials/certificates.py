"""Makes and judges certificates. The time is passed in."""

import ipaddress
import secrets
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

AUTHORITY_LIFE = timedelta(days=5 * 365)
SERVER_LIFE = timedelta(days=365)
_CLOCK_SKEW = timedelta(hours=1)


def pem(certificates: Iterable[x509.Certificate]) -> bytes:
    return b"".join(each.public_bytes(serialization.Encoding.PEM) for each in certificates)


def certificates_in(data: bytes) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(data)
    except ValueError:
        return []


class Pair(NamedTuple):
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def read(cls, data: dict[str, bytes], stem: str) -> Self | None:
        """None unless STEM.crt and STEM.key are whole and belong together."""
        try:
            certificate = x509.load_pem_x509_certificate(data[f"{stem}.crt"])
            key = serialization.load_pem_private_key(data[f"{stem}.key"], None)
        except (KeyError, ValueError, TypeError, UnsupportedAlgorithm):
            return None
        if (
            isinstance(key, ec.EllipticCurvePrivateKey)
            and key.public_key() == certificate.public_key()
        ):
            return cls(certificate, key)
        return None

    def data(self, stem: str) -> dict[str, bytes]:
        key = self.key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        return {f"{stem}.crt": pem([self.certificate]), f"{stem}.key": key}

    def has_expired(self, now: datetime) -> bool:
        return now >= self.certificate.not_valid_after_utc

    def is_due(self, now: datetime) -> bool:
        """In the last third of its life, which leaves months to notice a failure to renew."""
        start, end = self.certificate.not_valid_before_utc, self.certificate.not_valid_after_utc
        return not start <= now < end - (end - start) / 3

    def serves(self, hosts: Iterable[str], signer: "Pair") -> bool:
        try:
            self.certificate.verify_directly_issued_by(signer.certificate)
            names = self.certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        except (ValueError, TypeError, InvalidSignature, x509.ExtensionNotFound):
            return False
        return set(names.value) == set(map(_host, hosts))


def _host(text: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(text))
    except ValueError:
        return x509.DNSName(text)


def new_authority(now: datetime) -> Pair:
    # A name of its own, since clients look an issuer up by name while they trust two.
    return _new(f"gpusleuth CA {secrets.token_hex(8)}", now, AUTHORITY_LIFE, None)


def new_server(hosts: Iterable[str], signer: Pair, now: datetime) -> Pair:
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    names = x509.SubjectAlternativeName(map(_host, hosts))
    return _new("gpusleuth", now, SERVER_LIFE, signer, usage, names)


def _new(
    name: str, now: datetime, life: timedelta, signer: Pair | None, *extensions: x509.ExtensionType
) -> Pair:
    key, is_authority = ec.generate_private_key(ec.SECP256R1()), signer is None
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    issuer, issuer_key = (signer.certificate.subject, signer.key) if signer else (subject, key)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + life)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        .add_extension(usage, critical=True)
    )
    identifiers = (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()),
    )
    for extension in (*identifiers, *extensions):
        builder = builder.add_extension(extension, critical=False)
    return Pair(builder.sign(issuer_key, hashes.SHA256()), key)
