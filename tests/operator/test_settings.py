import pytest

from gpusleuth_core.errors import BadInput
from gpusleuth_operator.settings import Settings, hosts, seconds


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0", 0),
        ("0s", 0),
        ("90s", 90),
        ("1h30m", 5400),
        ("168h0m0s", 604_800),
        (" 7 Days\n", 604_800),
        ("1.5h", 5400),
    ],
)
def test_times_as_people_write_them(text, expected):
    assert seconds("--finding-ttl", text) == expected


@pytest.mark.parametrize("text", ["", "7", "-1d", "500ms", "1 month", "nan"])
def test_any_other_time_is_refused(text):
    with pytest.raises(BadInput, match=r"--finding-ttl is .* such as 30s"):
        seconds("--finding-ttl", text)


def test_hosts_as_people_list_them():
    assert hosts("--controller-dns", " A.svc., a.svc [::1],10.0.0.1,") == (
        "a.svc",
        "::1",
        "10.0.0.1",
    )
    with pytest.raises(BadInput, match=r"'a\.svc:7447', which is no host"):
        hosts("--controller-dns", "a.svc:7447")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"redis_secret": "a"}, "--redis-secret also needs --namespace"),
        ({"webhook_listen": "[::]:9443"}, "needs --webhook-secret and --kernels-image"),
        ({"namespace": "a/b"}, "--namespace is 'a/b'"),
        ({"namespace": "a", "redis_secret": "b", "ca_secret": "b"}, "different Secrets"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_the_start(settings, message):
    with pytest.raises(BadInput, match=message):
        Settings(**settings)
