import uuid
from dataclasses import dataclass
from functools import partial

import pytest
from support.s3 import (
    create_certificates,
    forward_request,
    make_boto_client,
    start_http_server,
    start_minio,
)


@dataclass
class Bucket:
    """A new bucket, with botocore as the independent client."""

    name: str
    client: object

    def make_uri(self, key):
        return f"s3://{self.name}/{key}"

    def list_keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=prefix
        )
        return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def list_upload_keys(self):
        """Returns the keys that have an unfinished multipart upload.

        MinIO lists a whole bucket from a cache, which keeps an upload that no longer exists if its
        client disconnected during the completion. It lists a single key from its disk.
        """

        def list_keys(**options):
            reply = self.client.list_multipart_uploads(Bucket=self.name, **options)
            return {upload["Key"] for upload in reply.get("Uploads", [])}

        return [key for key in list_keys() if list_keys(Prefix=key)]

    def read_object(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write_object(self, key, body):
        self.client.put_object(Bucket=self.name, Key=key, Body=body)


@pytest.fixture(scope="session")
def minio_url(tmp_path_factory):
    with start_minio(tmp_path_factory.mktemp("minio")) as url:
        yield url


@pytest.fixture(scope="session")
def boto_client(minio_url):
    return make_boto_client(minio_url)


@pytest.fixture(scope="session")
def tls_minio(tmp_path_factory):
    """A second server's URL, the PEM file of its private certificate authority, and a client."""
    directory = tmp_path_factory.mktemp("minio-tls")
    ca_path = create_certificates(directory)
    with start_minio(directory, ca_path) as url:
        yield url, str(ca_path), make_boto_client(url, verify=str(ca_path))


def create_bucket(client):
    name = f"test-{uuid.uuid4().hex}"
    client.create_bucket(Bucket=name)
    return Bucket(name, client)


@pytest.fixture
def bucket(minio_url, boto_client, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio_url)
    return create_bucket(boto_client)


@pytest.fixture
def tls_bucket(tls_minio, monkeypatch):
    url, ca_path, client = tls_minio
    monkeypatch.setenv("AWS_ENDPOINT_URL", url)
    monkeypatch.setenv("AWS_CA_BUNDLE", ca_path)
    return create_bucket(client)


@pytest.fixture(params=["bucket", "tls_bucket"], ids=["http", "tls"])
def http_or_tls_bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(bucket, minio_url, monkeypatch):
    """The endpoint that libckpt uses. Replace `respond`, which defaults to `forward`."""
    forward = partial(forward_request, endpoint_url=minio_url)
    with start_http_server(forward) as server:
        server.forward = forward
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server
