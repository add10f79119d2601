"""Connections to Redis. They fail promptly: each caller has its own way to wait out an outage."""

import logging
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import redis
import redis.asyncio
import redis.asyncio.connection
import redis.asyncio.retry
import redis.connection
import redis.retry
from redis.backoff import NoBackoff

from gpusleuth_core.backoff import Backoff
from gpusleuth_core.errors import BadInput, SleuthError

log = logging.getLogger(__name__)

_OPTIONS: dict[str, Any] = {"socket_timeout": 5, "socket_connect_timeout": 5, "protocol": 2}
_INGEST_CONNECTIONS = 64


@dataclass(frozen=True)
class RedisAccess:
    """The URL may hold a password too, so no message repeats it."""

    url: str = field(repr=False)
    password: str = field(default="", repr=False)
    password_file: Path | None = None
    ca: Path | None = None


class _Password(redis.CredentialProvider):
    """The file is read for each new connection, so the password can change without a restart."""

    def __init__(self, access: RedisAccess, user: str | None) -> None:
        self._access, self._user = access, user

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        password, file = self._access.password, self._access.password_file
        try:
            password = file.read_text("utf-8-sig") if file else password
        except (OSError, UnicodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is not text"
            raise redis.ConnectionError(f"cannot read its password from {file}: {reason}") from None
        password = password.rstrip("\r\n")
        return (self._user, password) if self._user else (password,)

    async def get_credentials_async(self) -> tuple[str] | tuple[str, str]:
        return self.get_credentials()


def _options(access: RedisAccess | str, flavour: Any) -> dict[str, Any]:
    access = RedisAccess(access) if isinstance(access, str) else access
    try:
        options = {**_OPTIONS, **flavour.parse_url(access.url)}
    except ValueError:
        raise BadInput("The Redis URL must look like redis://[:PASSWORD@]HOST:6379/0.") from None
    if sum(map(bool, (options.get("password"), access.password, access.password_file))) > 1:
        places = "the URL, GPUSLEUTH_REDIS_PASSWORD or --redis-password-file"
        raise BadInput(f"Give the Redis password in one place only: {places}.")
    if access.password or access.password_file:
        options["credential_provider"] = _Password(access, options.pop("username", None))
    if options.get("connection_class") is flavour.SSLConnection:
        options.setdefault("ssl_check_hostname", True)  # Off by default before redis-py 6.
        if access.ca:
            options["ssl_ca_certs"] = str(access.ca)
    elif access.ca:
        raise BadInput("--redis-ca is for a Redis that speaks TLS; start its URL with rediss://.")
    return options


def connect(access: RedisAccess | str) -> redis.Redis:
    options = _options(access, redis.connection)
    pool = redis.ConnectionPool(retry=redis.retry.Retry(NoBackoff(), 0), **options)
    client = redis.Redis.from_pool(pool)
    try:
        client.ping()
    except redis.RedisError as error:
        is_refused = isinstance(error, redis.AuthenticationError)
        advice = "correct its password" if is_refused else "start it, or correct --redis"
        raise SleuthError(f"Cannot use Redis ({str(error).rstrip('.')}); {advice}.") from error
    return client


def connect_when_up(access: RedisAccess | str, stop: threading.Event) -> redis.Redis | None:
    backoff = Backoff(log, "Connecting to Redis")
    while not stop.is_set():
        try:
            client = connect(access)
        except BadInput:
            raise
        except SleuthError as error:
            stop.wait(backoff.failed(error))
        else:
            backoff.succeeded()
            return client
    return None


def connect_async(access: RedisAccess | str) -> redis.asyncio.Redis:
    pool = redis.asyncio.BlockingConnectionPool(
        max_connections=_INGEST_CONNECTIONS,
        retry=redis.asyncio.retry.Retry(NoBackoff(), 0),
        **_options(access, redis.asyncio.connection),
    )
    return redis.asyncio.Redis.from_pool(pool)
