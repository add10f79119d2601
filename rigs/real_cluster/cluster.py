"""Starts and stops the cluster, and talks to it from outside its network namespace."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from real_cluster import disks, images
from real_cluster.control_plane import LIVE
from real_cluster.guests import GUESTS
from support.paths import IMPORT_PATH
from support.tables import rows_by_column
from support.waiting import eventually

_PID = LIVE / "supervisor.pid"
_SHELL = """
import socket, sys
node = socket.create_connection((sys.argv[1], 23))
node.sendall(sys.stdin.buffer.read())
node.shutdown(socket.SHUT_WR)
sys.stdout.buffer.write(node.makefile("rb").read())
"""


def say(news):
    print(time.strftime("%T"), news, flush=True)


def wait_for(condition, what, minutes=10):
    say(f"Waiting for {what}")
    return eventually(condition, what, timeout=minutes * 60, every=3)


def attempt(name, *arguments, stdin=""):
    command = [LIVE / "bin" / name, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True)


def run(name, *arguments, stdin=""):
    result = attempt(name, *arguments, stdin=stdin)
    assert result.returncode == 0, f"{name} {arguments}:\n{result.stdout}{result.stderr}"
    return result.stdout


def kubectl(*arguments, stdin=""):
    return run("kubectl", *arguments, stdin=stdin)


def items(*arguments):
    return json.loads(kubectl("get", *arguments, "-o", "json"))["items"]


def table(*arguments):
    return rows_by_column(kubectl("get", *arguments))


def on_node(name, script):
    """What a shell script prints, as root on that node."""
    arguments = (sys.executable, "-c", _SHELL, GUESTS[name].address)
    return run("in-cluster", *arguments, stdin=f"exec 2>&1\n{script}\n")


def _supervisor():
    try:
        pid = int(_PID.read_text())
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
    except (OSError, ValueError):
        return None
    return pid if b"real_cluster.supervisor" in command else None


def build():
    assert not _supervisor(), "a cluster is already up: `make stop-cluster` ends it"
    say("Building the images")
    images.publish_helpers()
    images.publish_gpusleuth()
    say("Building the nodes' disks")
    disks.make_root_disk()
    disks.make_host_disk()


def start():
    shutil.rmtree(LIVE, ignore_errors=True)
    LIVE.mkdir(mode=0o700, parents=True)
    log = LIVE / "supervisor.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", "real_cluster.supervisor"],
            env=os.environ | {"PYTHONPATH": IMPORT_PATH},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    _PID.write_text(str(process.pid))

    def has_started():
        assert process.poll() is None, log.read_text()
        return "Started" in log.read_text()

    wait_for(has_started, "the control plane")
    kubectl("apply", "-f", Path(__file__).with_name("storage.yaml"))
    ready = ["Ready"] * len(GUESTS)
    wait_for(lambda: [row["STATUS"] for row in table("nodes")] == ready, "the nodes to boot")


def stop():
    """The logs stay, until the next start."""
    if pid := _supervisor():
        os.kill(pid, signal.SIGTERM)
        eventually(lambda: not _supervisor(), "the cluster to stop")
