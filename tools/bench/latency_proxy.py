"""A loopback TCP proxy that gives each connection the latency and throughput of AWS S3."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

LATENCY_SECONDS = 0.03
BYTES_PER_SECOND = 80e6
REQUEST_PREFIXES = (b"GET /", b"PUT /", b"POST ", b"HEAD ", b"DELET")


def relay_bytes(
    source: socket.socket, destination: socket.socket, on_request: Callable[[], None]
) -> None:
    """Copies one direction inside the kernel, so that the proxy takes little CPU time."""
    pipe_output, pipe_input = os.pipe()
    ready_time = 0.0
    with suppress(OSError):
        while prefix := source.recv(5, socket.MSG_PEEK):
            if prefix in REQUEST_PREFIXES:
                on_request()
                time.sleep(LATENCY_SECONDS)
            remaining = os.splice(source.fileno(), pipe_input, 1 << 20)
            ready_time = max(ready_time, time.monotonic() - 0.005) + remaining / BYTES_PER_SECOND
            while remaining:
                remaining -= os.splice(pipe_output, destination.fileno(), remaining)
            if (delay := ready_time - time.monotonic()) > 0.004:
                time.sleep(delay)
        destination.shutdown(socket.SHUT_WR)
    os.close(pipe_input)
    os.close(pipe_output)


def serve_connections(
    listener: socket.socket, server_port: int, on_request: Callable[[], None]
) -> None:
    while True:
        client, _ = listener.accept()
        server = socket.create_connection(("127.0.0.1", server_port))
        for source, destination in (client, server), (server, client):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            arguments = source, destination, on_request
            threading.Thread(target=relay_bytes, args=arguments, daemon=True).start()
