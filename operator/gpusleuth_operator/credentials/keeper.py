"""Creates what is missing, renews what grows old, and leaves the rest as it is.

All state is in the objects themselves, so a turn may stop anywhere and the next one goes on.
"""

import base64
import os
import secrets
import ssl
from collections.abc import Callable
from datetime import UTC, datetime

from gpusleuth_core.errors import SleuthError
from gpusleuth_core.kube.client import Client, Resource
from gpusleuth_operator.credentials.authority import Authority
from gpusleuth_operator.credentials.certificates import Pair, certificates_in, new_server
from gpusleuth_operator.credentials.stored import CONFIG_MAPS, SECRETS, Stored
from gpusleuth_operator.settings import Settings

LOOK_SECONDS = 10
WEBHOOKS = Resource("/apis/admissionregistration.k8s.io/v1", "mutatingwebhookconfigurations")


class Keeper:
    def __init__(
        self,
        client: Client,
        settings: Settings,
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        self._client, self._settings, self._clock = client, settings, clock
        self._password: dict[str, bytes] = {}
        self._served = b""
        self._expiries: dict[str, float] = {}
        self.webhook_certificate: ssl.SSLContext | None = None
        self.has_finished_once = False

    @property
    def first_expiry(self) -> float:
        """Unix time, of the certificates in use."""
        return min(self._expiries.copy().values(), default=float("inf"))

    def turn(self) -> None:
        settings = self._settings
        if settings.redis_secret:
            self._keep_password(self._secret(settings.redis_secret))
        stored = self._secret(settings.ca_secret) if settings.ca_secret else None
        authority = self._keep_certificates(stored) if stored else None
        if settings.webhook_secret:
            self._serve_webhook(self._secret(settings.webhook_secret))
        # Only now do all clients have the successor, so only now may its overlap begin.
        if stored and authority and authority.successor and not authority.published_at:
            stored.save(authority._replace(published_at=self._clock()).data())
        self.has_finished_once = True

    def _secret(self, name: str) -> Stored:
        return Stored(self._client, SECRETS, self._settings.namespace, name)

    def _keep_password(self, stored: Stored) -> None:
        if not stored.exists:
            # One that was deleted by mistake comes back as it was, since Redis still runs with it.
            stored.save(self._password or {"password": secrets.token_hex(32).encode()})
        self._password = stored.data

    def _keep_certificates(self, stored: Stored) -> Authority:
        settings, now = self._settings, self._clock()
        authority = Authority.advanced(stored.data, now)
        stored.save(authority.data())
        self._note_expiry(stored)
        bundle = {"ca.crt": authority.bundle}
        if settings.ca_configmap:
            Stored(self._client, CONFIG_MAPS, settings.namespace, settings.ca_configmap).save(
                bundle
            )
        servers = {
            settings.controller_secret: settings.controller_dns,
            settings.webhook_secret: settings.webhook_dns,
        }
        for name, hosts in servers.items():
            if hosts:
                pair = Pair.read((server := self._secret(name)).data, "tls")
                if not pair or pair.is_due(now) or not pair.serves(hosts, authority.signer):
                    pair = new_server(hosts, authority.signer, now)
                server.save(pair.data("tls") | bundle)
                self._note_expiry(server)
        return authority

    def _note_expiry(self, stored: Stored) -> None:
        for certificate in certificates_in(stored.data.get("tls.crt", b""))[:1]:
            self._expiries[str(stored)] = certificate.not_valid_after_utc.timestamp()

    def _serve_webhook(self, stored: Stored) -> None:
        data = stored.data
        if (both := data.get("tls.crt", b"") + b"\n" + data.get("tls.key", b"")) != self._served:
            try:
                self.webhook_certificate, self._served = _server_context(both), both
            except ssl.SSLError as error:
                lack = "has no tls.crt and tls.key that belong together"
                raise SleuthError(
                    f"The {stored} {lack if stored.exists else 'does not exist'}."
                ) from error
            self._note_expiry(stored)
        if self._settings.webhook_configuration:
            self._publish_to_webhooks(data.get("ca.crt") or data["tls.crt"])

    def _publish_to_webhooks(self, bundle: bytes) -> None:
        path = WEBHOOKS.path(name=self._settings.webhook_configuration)
        # Helm may create it last, and an absent one has nobody to mislead.
        if (item := self._client.find(path)) is None:
            return
        text, hooks = base64.b64encode(bundle).decode(), item.get("webhooks", ())
        if any(hook["clientConfig"].get("caBundle") != text for hook in hooks):
            for hook in hooks:
                hook["clientConfig"]["caBundle"] = text
            version = {"resourceVersion": item["metadata"]["resourceVersion"]}
            self._client.request("PATCH", path, {"metadata": version, "webhooks": hooks})


def _server_context(chain_and_key: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # OpenSSL wants a file, and the key should never be on a disk.
    with open(os.memfd_create("certificate"), "wb", buffering=0) as file:
        file.write(chain_and_key)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password=b"")
    return context
