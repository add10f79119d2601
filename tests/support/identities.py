"""Certificates of a test's own authority, and agents' tokens from a test's own API server."""

import base64
import ipaddress
import json
import secrets
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from gpusleuth_core.transport import TOKEN_AUDIENCE
from support.pods import pod

_PEM = serialization.Encoding.PEM


def _certificate(subject, key, issuer, issuer_key, extension):
    def name(text):
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    now, day = datetime.now(UTC), timedelta(days=1)
    serial = x509.random_serial_number()
    builder = x509.CertificateBuilder(
        name(issuer), name(subject), key.public_key(), serial, now - day, now + 30 * day
    )
    is_authority = subject == issuer
    for each in (
        extension,
        x509.BasicConstraints(is_authority, None),
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()),
    ):
        builder = builder.add_extension(each, critical=isinstance(each, x509.BasicConstraints))
    return builder.sign(issuer_key, hashes.SHA256()).public_bytes(_PEM)


class Authority:
    def __init__(self):
        self._name, self._key = secrets.token_hex(4), ec.generate_private_key(ec.SECP256R1())
        signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
        self.pem = _certificate(self._name, self._key, self._name, self._key, signs_certificates)

    def issue(self, folder, host=None):
        """Writes tls.key and tls.crt, by default for the loopback address."""
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.DNSName(host) if host else x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
        names = x509.SubjectAlternativeName([name])
        form = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        (folder / "tls.key").write_bytes(key.private_bytes(_PEM, *form))
        (folder / "tls.crt").write_bytes(_certificate("server", key, self._name, self._key, names))


class Account:
    """A ServiceAccount, whose tokens are asked for as a kubelet does."""

    def __init__(self, cluster, name="agent"):
        self._cluster, self.namespace, self._name = cluster, cluster.new_namespace(), name
        self._path = f"/api/v1/namespaces/{self.namespace.name}/serviceaccounts"
        cluster.client.request("POST", self._path, {"metadata": {"name": name}})
        self.flag = f"{self.namespace.name}/{name}"

    def token(self, node, audience=TOKEN_AUDIENCE, pod_name=None):
        spec = {"audiences": [audience] if audience else [], "expirationSeconds": 3600}
        if node:
            manifest = pod(pod_name or f"agent-{secrets.token_hex(4)}", monitor=None, node=node)
            manifest["spec"]["serviceAccountName"] = self._name
            name = self.namespace.create_pod(manifest)["metadata"]["name"]
            spec["boundObjectRef"] = {"apiVersion": "v1", "kind": "Pod", "name": name}
        path = f"{self._path}/{self._name}/token"
        return self._cluster.client.request("POST", path, {"spec": spec})["status"]["token"]

    def aged(self, token, seconds):
        """The same token as if issued earlier. The API server grants none under ten minutes."""
        header, claims, _ = token.split(".")
        claims = json.loads(base64.urlsafe_b64decode(claims + "=="))
        claims |= {time: claims[time] - seconds for time in ("iat", "nbf", "exp")}
        signed = f"{header}.{_encoded(json.dumps(claims).encode())}"
        key = serialization.load_pem_private_key(self._cluster.signing_key.read_bytes(), None)
        numbers = utils.decode_dss_signature(key.sign(signed.encode(), ec.ECDSA(hashes.SHA256())))
        return f"{signed}.{_encoded(b''.join(number.to_bytes(32) for number in numbers))}"


def _encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()
