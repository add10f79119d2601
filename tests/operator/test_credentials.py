"""Against a real API server, with only the chart's rights, on a virtual clock."""

import base64
import ssl
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from gpusleuth_core.errors import SleuthError
from gpusleuth_core.kube.client import ApiError
from gpusleuth_operator.credentials.certificates import certificates_in
from gpusleuth_operator.credentials.keeper import Keeper
from gpusleuth_operator.credentials.stored import CONFIG_MAPS, SECRETS, Stored
from gpusleuth_operator.settings import Settings

HOST = "controller.gpusleuth.svc"
NAMES = {
    "redis_secret": "redis",
    "ca_secret": "ca",
    "ca_configmap": "ca",
    "controller_secret": "controller",
}


class Installation:
    def __init__(self, admin, operator, namespace):
        self.admin, self.operator, self.namespace = admin, operator, namespace
        self.now = datetime.now(UTC)
        self.start()

    def start(self, hosts=(HOST,)):
        settings = Settings(self.namespace, controller_dns=hosts, **NAMES)
        self.keeper = Keeper(self.operator, settings, lambda: self.now)

    def turn(self, **later):
        self.now += timedelta(**later)
        self.keeper.turn()

    def secret(self, name):
        return Stored(self.admin, SECRETS, self.namespace, name).data

    def edit(self, name, data):
        texts = {key: base64.b64encode(value).decode() for key, value in data.items()}
        self.admin.request("PATCH", SECRETS.path(self.namespace, name), {"data": texts})

    def versions(self):
        items = (
            i
            for kind in (SECRETS, CONFIG_MAPS)
            for i in self.admin.items(kind.path(self.namespace))
        )
        return [item["metadata"]["resourceVersion"] for item in items]

    @property
    def served(self):
        return self.secret("controller")["tls.crt"]

    @property
    def published(self):
        return Stored(self.admin, CONFIG_MAPS, self.namespace, "ca").data["ca.crt"]

    def trusts(self, bundle, served, host=HOST):
        policy = PolicyBuilder().store(Store(certificates_in(bundle))).time(self.now)
        try:
            policy.build_server_verifier(x509.DNSName(host)).verify(certificates_in(served)[0], [])
        except VerificationError:
            return False
        return True


@pytest.fixture
def installed(cluster, namespace, account):
    verbs = "get create patch"
    operator = account(
        here=[("secrets", verbs, "redis", "ca", "controller"), ("configmaps", verbs, "ca")]
    )
    return Installation(cluster.client, operator, namespace.name)


def test_all_is_made_once_and_a_restart_changes_nothing(installed):
    installed.turn()
    assert len(installed.secret("redis")["password"]) == 64
    assert installed.trusts(installed.published, installed.served)
    assert not installed.trusts(installed.published, installed.served, "another.gpusleuth.svc")
    assert b"PRIVATE" not in installed.published
    before = installed.versions()
    installed.start()
    installed.turn(days=30)
    assert installed.versions() == before


def test_those_rights_reach_no_other_secret(installed):
    other = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "other"}}
    for attempt in (
        lambda: installed.operator.apply(SECRETS.path(installed.namespace, "other"), other),
        lambda: installed.operator.request("POST", SECRETS.path(installed.namespace), other),
        lambda: list(installed.operator.items(SECRETS.path(installed.namespace))),
    ):
        with pytest.raises(ApiError, match="forbidden"):
            attempt()


def test_for_eight_years_either_side_may_lag_a_turn_behind_the_other(installed):
    installed.turn()
    password, issuers = installed.secret("redis"), set()
    bundle, served = installed.published, installed.served
    for _ in range(30):
        installed.start()
        installed.turn(days=100)
        for trusted in (bundle, bundle := installed.published):
            assert installed.trusts(trusted, served)
            assert installed.trusts(trusted, installed.served)
        served = installed.served
        issuers.add(certificates_in(served)[0].issuer)
        assert len(certificates_in(bundle)) <= 2
    assert (len(issuers), installed.secret("redis")) == (3, password)
    assert installed.keeper.first_expiry > (installed.now + timedelta(days=100)).timestamp()


def test_a_successor_signs_only_a_day_after_agents_were_given_it(installed):
    installed.turn()
    old, path = installed.published, CONFIG_MAPS.path(installed.namespace, "ca")
    label = "app.kubernetes.io/managed-by"
    installed.admin.request("PATCH", path, {"metadata": {"labels": {label: "somebody"}}})
    for days in (1300, 5):
        with pytest.raises(SleuthError, match="ConfigMap ca was not made by the operator"):
            installed.turn(days=days)
    installed.admin.request("PATCH", path, {"metadata": {"labels": {label: "gpusleuth-operator"}}})
    installed.turn()
    installed.turn(hours=23)
    assert installed.trusts(old, installed.served)
    installed.turn(hours=1)
    assert not installed.trusts(old, installed.served)
    assert installed.trusts(installed.published, installed.served)


def test_it_recovers_from_expiry_damage_and_new_names(installed):
    installed.turn()
    installed.turn(days=4000)
    assert installed.trusts(installed.published, installed.served)
    for name in ("controller", "ca"):
        installed.edit(name, {"tls.key": b"damaged"})
        installed.turn()
        assert installed.trusts(installed.published, installed.served)
        assert b"PRIVATE KEY" in installed.secret(name)["tls.key"]
    installed.start(hosts=("renamed.svc", "10.0.0.1"))
    installed.turn()
    assert installed.trusts(installed.published, installed.served, "renamed.svc")


def test_a_deleted_password_comes_back_as_it_was(installed):
    installed.turn()
    password = installed.secret("redis")
    installed.admin.request("DELETE", SECRETS.path(installed.namespace, "redis"))
    installed.turn()
    assert installed.secret("redis") == password


def test_a_users_own_secrets_are_never_written(installed):
    for name in ("redis", "controller"):
        own = {"metadata": {"name": name}, "stringData": {"mine": "1"}}
        installed.admin.request("POST", SECRETS.path(installed.namespace), own)
    with pytest.raises(SleuthError, match="Secret controller was not made by the operator"):
        installed.turn()
    assert installed.secret("redis") == installed.secret("controller") == {"mine": b"1"}
    assert not installed.keeper.has_finished_once


def test_of_two_operators_that_race_the_first_wins(installed):
    first, second = (
        Stored(installed.operator, SECRETS, installed.namespace, "redis") for _ in "12"
    )
    first.save({"password": b"first"})
    with pytest.raises(ApiError, match="conflict"):
        second.save({"password": b"second"})
    assert installed.secret("redis") == {"password": b"first"}


def test_a_users_own_webhook_certificate_is_served_and_only_read(installed, account):
    settings = Settings(installed.namespace, webhook_secret="controller")
    keeper = Keeper(account(here=[("secrets", "get", "controller")]), settings)
    with pytest.raises(SleuthError, match="Secret controller does not exist"):
        keeper.turn()
    installed.turn()
    keeper.turn()
    assert isinstance(context := keeper.webhook_certificate, ssl.SSLContext)
    installed.edit("controller", {"tls.key": installed.secret("ca")["tls.key"]})
    with pytest.raises(SleuthError, match="belong together"):
        keeper.turn()
    assert keeper.webhook_certificate is context
