"""How the three services start, stop and fail."""

import json
import os
import socket
import subprocess

import pytest

from gpusleuth_core.errors import BadInput
from gpusleuth_core.transport import address
from support.paths import GPUSLEUTH, ROOT
from support.servers import free_port


def failure(*arguments, **env):
    """The exit status, and the only line of output."""
    command = [GPUSLEUTH, *arguments]
    result = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)
    [line] = (result.stdout + result.stderr).splitlines()
    return result.returncode, line


def altered_kubeconfig(cluster, folder, old, new):
    (folder / "kubeconfig").write_text(cluster.kubeconfig.read_text().replace(old, new))
    return str(folder / "kubeconfig")


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("agent", "no usable cluster credentials in {}"),
        ("operator", "no usable cluster credentials in {}"),
        ("jobs", "{} is not a kubeconfig file"),
    ],
)
def test_an_unusable_kubeconfig_is_named_but_not_quoted(command, complaint, tmp_path):
    (tmp_path / "broken").write_text("users: [{token: s3cret")
    status, line = failure(command, KUBECONFIG=str(tmp_path / "broken"))
    assert (status, "s3cret" in line) == (1, False)
    assert complaint.format(tmp_path / "broken") in line


def test_an_api_server_that_does_not_answer(cluster, tmp_path):
    host, closed = cluster.client.configuration.host, f"https://127.0.0.1:{free_port()}"
    status, line = failure("jobs", KUBECONFIG=altered_kubeconfig(cluster, tmp_path, host, closed))
    assert (status, f"Cannot reach the API server at {closed}" in line) == (1, True)


def test_credentials_that_are_refused(cluster, tmp_path):
    token = json.loads(cluster.kubeconfig.read_text())["users"][0]["user"]["token"]
    kubeconfig = altered_kubeconfig(cluster, tmp_path, token, "expired")
    assert failure("operator", KUBECONFIG=kubeconfig) == (
        1,
        "gpusleuth: The API server answered: Unauthorized.",
    )


@pytest.mark.parametrize(("scheme", "expected"), [("redis", 1), ("http", 2)])
def test_a_bad_redis_url_is_reported_without_its_password(scheme, expected):
    url = f"{scheme}://:s3cret@127.0.0.1:{free_port()}"
    status, line = failure("controller", GPUSLEUTH_REDIS=url)
    assert (status, "Redis" in line, "s3cret" in line) == (expected, True, False)


def test_a_port_that_is_taken(cluster, redis_server):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        flags = ["--redis", redis_server.url, "--listen", listen]
        status, line = failure("controller", *flags, **cluster.env)
    assert (status, f"Cannot listen on {listen}" in line) == (1, True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("controller", "controller:7447"), (" 10.0.0.1:80\n", "10.0.0.1:80"), ("[::1]:9", "[::1]:9")],
)
def test_an_address_may_leave_out_its_port(text, expected):
    assert address(text) == expected


@pytest.mark.parametrize("text", ["", ":7447", "7447", "host:0", "host:65536", "http://host:1"])
def test_anything_else_is_no_address(text):
    with pytest.raises(BadInput, match="is not an address"):
        address(text)


def test_a_cluster_without_the_definitions(cluster):
    cluster.kubectl("delete", "-f", ROOT / "crds")
    try:
        status, line = failure("operator", **cluster.env)
    finally:
        cluster.install_definitions()
    assert (status, "kubectl apply -f crds/" in line) == (1, True)
