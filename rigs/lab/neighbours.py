"""Programs that are no part of the job, and compete with it as hard as their `level` says."""

import mmap
import os
import random
import socket
import sys
import threading
import time

from lab.orders import Orders

_CPU_PERIOD = 0.02
_MOST_READERS, _READ_BYTES = 16, 1 << 14
_MOST_FLOWS, _PORT = 12, 5201


def _in_threads(orders, most, prepare):
    """Keeps that share of `most` threads at work, each repeating what `prepare` returns."""

    def work(number):
        once = prepare()
        while True:
            once() if number < orders["level"] * most else time.sleep(0.03)

    for number in range(most):
        threading.Thread(target=work, args=(number,)).start()


def compute(orders):
    while True:
        until = time.thread_time() + orders["level"] * _CPU_PERIOD
        while time.thread_time() < until:
            sum(range(500))
        if orders["level"] < 1:
            time.sleep((1 - orders["level"]) * _CPU_PERIOD)


def read(orders, path):
    file = os.open(path, os.O_RDONLY | os.O_DIRECT)
    blocks = os.lseek(file, 0, os.SEEK_END) // _READ_BYTES

    def prepare():
        buffer = mmap.mmap(-1, _READ_BYTES)
        return lambda: os.preadv(file, [buffer], random.randrange(blocks) * _READ_BYTES)

    _in_threads(orders, _MOST_READERS, prepare)


def send(orders, address):
    def prepare():
        flow, block = socket.create_connection((address, _PORT)), bytes(1 << 16)
        flow.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 17)  # So that it stops promptly.
        return lambda: flow.sendall(block)

    _in_threads(orders, _MOST_FLOWS, prepare)


def receive(orders):
    def drain(flow, buffer):
        while flow.recv_into(buffer, 0, socket.MSG_WAITALL):
            pass

    server = socket.create_server(("", _PORT))
    print("listening")
    while True:
        threading.Thread(target=drain, args=(server.accept()[0], bytearray(1 << 18))).start()


if __name__ == "__main__":
    program, orders_path, *arguments = sys.argv[1:]
    globals()[program](Orders(orders_path), *arguments)
