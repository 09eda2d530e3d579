"""A real MinIO server on the loopback interface, and HTTP servers that inject faults before it."""

import http.client
import os
import shutil
import socket
import ssl
import struct
import subprocess
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from support.hosts import find_free_port

ACCESS_KEY = "test-access-key"
SECRET_KEY = "test-secret-key"
_INSTALLED_MINIO = Path(__file__).resolve().parents[2] / "build/minio/bin/minio"


def make_aws_environment(endpoint_url):
    """Returns variables under which no request can leave the host or use the user's own keys."""
    return {
        "AWS_ENDPOINT_URL": endpoint_url,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1,localhost",
    }


def make_boto_client(endpoint_url, service="s3", **options):
    import botocore.session

    keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
    return botocore.session.Session().create_client(
        service, endpoint_url=endpoint_url, **({"region_name": "us-east-1"} | keys | options)
    )


def create_certificates(directory):
    """Writes a server's key and certificate. Returns the PEM file of their private authority."""

    def run_openssl(arguments):
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *arguments.split()]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)

    run_openssl("-subj /CN=ca -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign")
    run_openssl(
        "-subj /CN=minio -keyout private.key -out public.crt -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    )
    return directory / "ca.pem"


@contextmanager
def start_minio(directory, ca_path=None):
    """Yields the URL of a new server. With `ca_path` from create_certificates(), it uses TLS."""
    program = _INSTALLED_MINIO if _INSTALLED_MINIO.exists() else shutil.which("minio")
    assert program, "MinIO is missing. `make test` installs it."
    variables = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
    variables |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    log_path = directory / "minio.log"
    # Another process can take a free port before the server binds it.
    for _ in range(3):
        port = find_free_port()
        command = [program, "server", "--quiet", directory / "data"]
        command += ["--certs-dir", ca_path.parent if ca_path else directory / "no-certificates"]
        command += ["--address", f"127.0.0.1:{port}"]
        command += ["--console-address", f"127.0.0.1:{find_free_port()}"]
        with log_path.open("w") as log:
            server = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 120
            while server.poll() is None:
                if _is_minio_ready(port, ca_path):
                    yield f"{'https' if ca_path else 'http'}://127.0.0.1:{port}"
                    return
                assert time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.05)
        finally:
            server.kill()
            server.wait()
    raise AssertionError(log_path.read_text())


def _is_minio_ready(port, ca_path):
    """MinIO accepts connections before it is initialized, and answers them with status 503."""
    if ca_path:
        context = ssl.create_default_context(cafile=ca_path)
        connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=5, context=context)
    else:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes

    def is_commit(self):
        return self.method == "PUT" and self.path.endswith("/manifest.libckpt")


@dataclass
class Response:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    sent_bytes: int | None = None
    """If set, the connection is closed after this many bytes of the body."""


def make_error_response(status, code, **headers):
    body = f"<Error><Code>{code}</Code><Message>Injected.</Message></Error>"
    return Response(status, body.encode(), headers)


def forward_request(request, endpoint_url):
    """Keeps the Host header, so that the request's signature stays valid."""
    connection = http.client.HTTPConnection(urlsplit(endpoint_url).netloc, timeout=60)
    try:
        headers = {name: value for name, value in request.headers.items() if name != "expect"}
        connection.request(request.method, request.path, request.body or None, headers)
        reply = connection.getresponse()
        headers = {name.lower(): value for name, value in reply.getheaders()}
        headers.pop("transfer-encoding", None)
        return Response(reply.status, reply.read(), headers)
    finally:
        connection.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, body)
        self.server.requests.append(request)
        response = self.server.respond(request)
        if response is None:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return
        self.send_response_only(response.status)
        for name, value in ({"content-length": len(response.body)} | response.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.body[: response.sent_bytes])
        self.close_connection = response.sent_bytes is not None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve_request


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """Clients under test disconnect at any time, which is no error."""


@contextmanager
def start_http_server(respond):
    """Yields a server with the attributes `url`, `requests` and `respond`.

    `respond` takes a Request and returns a Response, or None to reset the connection.
    """
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.respond, server.requests = respond, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
