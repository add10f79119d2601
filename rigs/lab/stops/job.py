"""A small trainer or server that stops in the way that its argument names, when it reads a line.

With RANK set it is one rank of a DDP job, and with LOCAL_RANK it runs on a GPU.
Usage: python job.py WAY STEP_SECONDS FOLDER
"""

import asyncio
import ctypes
import http.server
import mmap
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time

import torch
import torch.distributed as dist
from torch import nn

WAY, STEP_SECONDS = sys.argv[1], float(sys.argv[2])
IS_CULPRIT = "CULPRIT" in os.environ
SECRET = "hunter2"
LONG = 3600
ENDINGS = ("end", "blocked-last-save", "failed-last-save")
DEVICE = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if "LOCAL_RANK" in os.environ else "cpu")
is_due, lock = mmap.mmap(-1, 1), threading.Lock()  # The loader's worker sees the first too.


def is_time(*ways):
    return WAY in ways and IS_CULPRIT and is_due[0]


def deadlock():
    with lock, lock:
        pass


def save_checkpoint():
    if is_time("blocked-save"):
        deadlock()
    if is_time("blocked-upload"):
        asyncio.run(asyncio.sleep(LONG))
    if is_time("dead-mount"):
        torch.save(torch.ones(8), f"{sys.argv[3]}/model.pt")
    if is_time("full-disk"):
        with open("/dev/full", "wb") as full:
            full.write(bytes(1 << 20))
    if is_time("long-save"):
        with tempfile.TemporaryFile() as file:
            while True:
                os.pwrite(file.fileno(), bytes(1 << 17), 0)
                time.sleep(0.05)


def save_model():
    """After the last step, while the other ranks end."""
    if is_time("blocked-last-save"):
        deadlock()
    if is_time("failed-last-save"):
        time.sleep(4)
        with open("/dev/full", "wb") as full:
            full.write(bytes(1 << 20))


def score_outputs():
    outputs = []
    if is_time("busy-loop", "long-scoring"):
        os.nice(19)  # It shares two cores with the round's other jobs.
        due = time.monotonic()
        while True:
            if WAY == "long-scoring" and time.monotonic() > due:
                outputs.append(b"x" * (1 << 20))
                due += 0.5


def validate():
    if is_time("blocked-validation"):
        time.sleep(LONG)
    weights = torch.ones(256, 256)
    while is_time("long-validation"):
        for _ in range(40):
            weights @ weights
        time.sleep(0.05)


def compile_kernels():
    work = "import time\nwhile True: sum(range(10**6)); time.sleep(0.05)"
    subprocess.run([sys.executable, "-Sc", work], check=True)


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            if is_time("loader"):
                time.sleep(LONG)
            yield torch.ones(8)


def misbehave():
    hoard = []
    if is_time("deadlock"):
        deadlock()
    if is_time("exception"):
        raise KeyError(f"Token: {SECRET}")
    if is_time("allocation"):
        torch.empty(1 << 50, device=DEVICE)
    while is_time("hoarding"):
        hoard.append(b"x" * (1 << 26))
    if is_time("segfault"):
        os.kill(os.getpid(), signal.SIGSEGV)
    if is_time("illegal-address"):  # The virtual GPU's kernel at address 0 has that fault.
        ctypes.CDLL("libcuda.so.1").cuLaunchKernel(None, *[1] * 6, 0, None, None, None)
        torch.cuda.synchronize()
    if is_time("bad-root"):
        dist.broadcast(torch.ones(1, device=DEVICE), src=7)
    if WAY == "own-wait":
        if is_time("own-wait"):
            deadlock()
        dist.all_reduce(torch.ones(1, device=DEVICE), async_op=True).wait()
    if is_time("early-exit"):
        sys.exit(0)
    if is_time("compilation"):
        compile_kernels()


def last_step(step):
    """The ranks agree on it through a file."""
    path = f"{sys.argv[3]}/last-step"
    if is_time(*ENDINGS) and not os.path.islink(path):
        os.symlink(str(step + 3), path)
    return int(os.readlink(path)) if os.path.islink(path) else None


def train():
    model = nn.Linear(8, 8, device=DEVICE)
    if "RANK" in os.environ:
        if IS_CULPRIT and WAY in ("never-joins", "slow-start"):
            time.sleep(LONG if WAY == "never-joins" else 20)
        dist.init_process_group("gloo" if DEVICE.type == "cpu" else "nccl")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, rows in enumerate(torch.utils.data.DataLoader(Rows(), num_workers=1)):
        loss = model(rows.to(DEVICE)).sum()
        misbehave()
        loss.backward()
        optimizer.step()
        loss.item()
        save_checkpoint()
        validate()
        score_outputs()
        time.sleep(STEP_SECONDS)
        if step == 0:
            print("working", flush=True)
        if WAY in ENDINGS and step == last_step(step):
            break
    save_model()


def serve():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(DEVICE)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if is_time("stuck-server"):
                deadlock()
            with torch.inference_mode():
                model(torch.ones(1, 8, device=DEVICE)).sum().item()
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()


def serve_from_a_queue():
    """As an engine whose front end speaks ZeroMQ: one thread drains a Unix socket for another."""
    model, requests = (
        nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(DEVICE),
        queue.SimpleQueue(),
    )
    inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    inbox.bind(path := f"{sys.argv[3]}/inbox")

    def drain():
        while True:
            requests.put(inbox.recv(100))

    threading.Thread(target=drain, daemon=True).start()
    print(path, flush=True)
    while requests.get():
        if is_time("stuck-engine"):
            deadlock()
        with torch.inference_mode():
            model(torch.ones(1, 8, device=DEVICE)).sum().item()


if DEVICE.type == "cuda":
    torch.cuda.set_device(DEVICE)
threading.Thread(target=lambda: is_due.write(os.read(0, 1)), daemon=True).start()
{"server": serve, "engine": serve_from_a_queue}.get(WAY.rpartition("-")[2], train)()
