"""Each credential provider gives keys that a real server accepts."""

import json
import subprocess
import sys
from datetime import datetime, timedelta, timezone
from urllib.parse import parse_qs

import pytest
import torch
from support.hosts import find_free_port
from support.s3 import (
    ACCESS_KEY,
    SECRET_KEY,
    Response,
    make_boto_client,
    make_error_response,
    start_http_server,
)
from support.states import assert_same, save_and_load

import libckpt

STATE = {"weight": torch.arange(6.0), "step": 3}


@pytest.fixture
def no_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.fixture
def write_config(tmp_path, monkeypatch, no_keys):
    def write(text, variable="AWS_CONFIG_FILE"):
        (tmp_path / variable).write_bytes(text.encode())
        monkeypatch.setenv(variable, str(tmp_path / variable))

    return write


@pytest.fixture
def issue_credentials(minio_url):
    """Returns temporary credentials from MinIO's own token service."""
    client = make_boto_client(minio_url, "sts")

    def issue(lifetime_seconds=3600, **options):
        role = "arn:aws:iam::123456789012:role/test"
        reply = client.assume_role(RoleArn=role, RoleSessionName="test", **options)
        expiration = datetime.now(timezone.utc) + timedelta(seconds=lifetime_seconds)
        return reply["Credentials"] | {"Expiration": expiration.isoformat()}

    return issue


def make_role_response(credentials):
    document = credentials | {"Token": credentials["SessionToken"]}
    del document["SessionToken"]
    return Response(body=json.dumps(document).encode())


def set_credential_variables(monkeypatch, credentials):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", credentials["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", credentials["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", credentials["SessionToken"])


def assert_round_trip(bucket):
    assert_same(save_and_load(STATE, bucket.make_uri("last")), STATE)


def test_environment_session_token_is_accepted(bucket, issue_credentials, monkeypatch):
    set_credential_variables(monkeypatch, issue_credentials())
    assert_round_trip(bucket)


def test_profile_saved_on_windows_is_read(bucket, minio_url, write_config, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", minio_url)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    write_config(f"[profile lab]\nservices = s\n[services s]\ns3 =\n  endpoint_url = {minio_url}/")
    lines = ["\ufeff# Keys", "[lab]", f"aws_access_key_id={ACCESS_KEY} "]
    lines += [f"AWS_SECRET_ACCESS_KEY = {SECRET_KEY}", ""]
    write_config("\r\n".join(lines), "AWS_SHARED_CREDENTIALS_FILE")
    assert_round_trip(bucket)


def test_rewritten_profile_is_read_again(bucket, write_config):
    profile = f"[default]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}"
    write_config(profile)
    assert_round_trip(bucket)
    write_config(profile + "-revoked")
    with pytest.raises(libckpt.FileSystemError, match="does not accept the keys"):
        libckpt.load(bucket.make_uri("last"))


def test_unknown_profile_is_named(bucket, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(libckpt.InvalidError, match='profile "absent"'):
        libckpt.load(bucket.make_uri("last"))


def test_credential_process_output_is_used(bucket, issue_credentials, write_config, tmp_path):
    (tmp_path / "keys.json").write_text(json.dumps(issue_credentials() | {"Version": 1}))
    write_config(f"[default]\ncredential_process = cat '{tmp_path}/keys.json'\n")
    assert_round_trip(bucket)


def test_credential_process_failure_hides_output(bucket, write_config):
    write_config("[default]\ncredential_process = echo top-secret\n")
    with pytest.raises(libckpt.FileSystemError, match="credential_process") as raised:
        libckpt.load(bucket.make_uri("last"))
    assert "top-secret" not in str(raised.value)


def test_profile_role_is_assumed_with_source_keys(proxy, bucket, write_config):
    write_config(
        "[default]\nrole_arn = arn:aws:iam::123456789012:role/test\nsource_profile = base\n"
        f"[profile base]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
    )
    assert_round_trip(bucket)
    assert all("x-amz-security-token" in request.headers for request in proxy.requests[1:])


def test_web_identity_token_is_exchanged(bucket, issue_credentials, no_keys, monkeypatch, tmp_path):
    fields = "".join(f"<{name}>{value}</{name}>" for name, value in issue_credentials().items())
    result = f"<AssumeRoleWithWebIdentityResult><Credentials>{fields}</Credentials>"
    body = f"<Response>{result}</AssumeRoleWithWebIdentityResult></Response>"
    (tmp_path / "token").write_text("a+b=c\n")
    with start_http_server(lambda _: Response(body=body.encode())) as token_service:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", token_service.url)
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
        monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/test")
        assert_round_trip(bucket)
    (request,) = token_service.requests
    assert parse_qs(request.body.decode())["WebIdentityToken"] == ["a+b=c"]


def test_container_credentials_refresh_before_expiry(
    bucket, issue_credentials, no_keys, monkeypatch
):
    lifetimes = iter([0, 3600])
    with start_http_server(
        lambda _: make_role_response(issue_credentials(next(lifetimes)))
    ) as agent:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{agent.url}/v1/credentials")
        monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN", "pod-token")
        assert_round_trip(bucket)
    assert [request.headers["authorization"] for request in agent.requests] == ["pod-token"] * 2


def test_instance_role_is_fetched_with_a_token(bucket, issue_credentials, no_keys, monkeypatch):
    def respond(request):
        if (request.method, request.path) == ("PUT", "/latest/api/token"):
            return Response(body=b"metadata-token")
        if request.headers.get("x-aws-ec2-metadata-token") != "metadata-token":
            return Response(401)
        if request.path == "/latest/meta-data/iam/security-credentials/trainer":
            return make_role_response(issue_credentials())
        return Response(body=b"trainer")

    with start_http_server(respond) as metadata_service:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata_service.url)
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        assert_round_trip(bucket)
    assert len(metadata_service.requests) == 3


def test_credentials_expiring_mid_save_are_replaced(
    proxy, bucket, issue_credentials, no_keys, monkeypatch
):
    first = issue_credentials()
    issued = iter([first, issue_credentials()])

    def respond(request):
        if request.is_commit() and request.headers["x-amz-security-token"] == first["SessionToken"]:
            return make_error_response(400, "ExpiredToken")
        return proxy.forward(request)

    proxy.respond = respond
    with start_http_server(lambda _: make_role_response(next(issued))) as agent:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", agent.url)
        assert_round_trip(bucket)
    assert len(agent.requests) == 2


def deny_access(monkeypatch, issue_credentials, proxy, bucket):
    statement = {"Effect": "Allow", "Action": ["s3:*"], "Resource": ["arn:aws:s3:::other/*"]}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    set_credential_variables(monkeypatch, issue_credentials(Policy=policy))


def use_wrong_secret(monkeypatch, issue_credentials, proxy, bucket):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")


def remove_keys(monkeypatch, issue_credentials, proxy, bucket):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")


def delete_bucket(monkeypatch, issue_credentials, proxy, bucket):
    bucket.client.delete_bucket(Bucket=bucket.name)


def expire_credentials(monkeypatch, issue_credentials, proxy, bucket):
    proxy.respond = lambda _: make_error_response(400, "ExpiredToken")


def close_endpoint(monkeypatch, issue_credentials, proxy, bucket):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{find_free_port()}")
    monkeypatch.setenv("LIBCKPT_TIMEOUT", "0.3")


@pytest.mark.parametrize(
    ("break_access", "message"),
    [
        (deny_access, r"access is denied \(AccessDenied\)"),
        (use_wrong_secret, "does not accept the keys"),
        (remove_keys, "no AWS credentials were found"),
        (delete_bucket, "bucket .* does not exist"),
        (expire_credentials, "have expired"),
        (close_endpoint, "is unreachable"),
    ],
)
def test_access_failure_is_named_and_never_means_no_checkpoint(
    break_access, message, monkeypatch, issue_credentials, proxy, bucket
):
    break_access(monkeypatch, issue_credentials, proxy, bucket)
    uri = bucket.make_uri("run")
    for call in (
        lambda: libckpt.save(STATE, uri),
        lambda: libckpt.load(uri),
        lambda: libckpt.Manager(uri).restore_latest(dict(STATE)),
    ):
        with pytest.raises(libckpt.FileSystemError, match=message) as raised:
            call()
        assert "-secret" not in str(raised.value)


def test_region_redirect_is_followed_without_leaving_the_endpoint(proxy, bucket):
    with start_http_server(lambda _: Response(500)) as other_host:

        def respond(request):
            if "/eu-west-1/s3/" in request.headers["authorization"]:
                return proxy.forward(request)
            headers = {"x-amz-bucket-region": "eu-west-1", "location": other_host.url}
            return make_error_response(301, "PermanentRedirect", **headers)

        proxy.respond = respond
        assert_round_trip(bucket)
    assert other_host.requests == []
    assert sum("/us-east-1/" in request.headers["authorization"] for request in proxy.requests) == 1


def test_http_proxy_variable_is_used(bucket, minio_url, proxy, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio_url)
    for name in ("no_proxy", "NO_PROXY", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    assert_round_trip(bucket)
    assert proxy.requests[0].path.startswith(minio_url)


def test_tls_needs_the_private_ca(tls_bucket, monkeypatch):
    assert_round_trip(tls_bucket)
    monkeypatch.delenv("AWS_CA_BUNDLE")
    with pytest.raises(libckpt.FileSystemError, match=r"certificate.*AWS_CA_BUNDLE"):
        libckpt.load(tls_bucket.make_uri("last"))


def test_local_save_does_not_load_libcurl(path):
    program = (
        "import libckpt, sys; libckpt.save({'step': 1}, sys.argv[1]); libckpt.load(sys.argv[1]);"
        "print('libcurl' in open('/proc/self/maps').read())"
    )
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True) == "False\n"


def test_instance_credentials_outlast_a_metadata_outage(
    proxy, bucket, issue_credentials, no_keys, monkeypatch
):
    def respond_with_role(request):
        is_role_request = request.path.endswith("/trainer")
        return make_role_response(credentials) if is_role_request else Response(body=b"trainer")

    credentials = issue_credentials()
    with start_http_server(respond_with_role) as metadata_service:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata_service.url)
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        assert_round_trip(bucket)
        # A rejection starts a renewal immediately, as the approach of the expiration does.
        metadata_service.respond = lambda _: None
        proxy.respond = lambda _: make_error_response(400, "ExpiredToken")
        with pytest.raises(libckpt.FileSystemError, match="cannot renew"):
            libckpt.load(bucket.make_uri("last"))
        proxy.respond = proxy.forward
        assert_same(libckpt.load(bucket.make_uri("last")), STATE)


def test_renewal_does_not_send_credentials_of_another_endpoint(
    proxy, bucket, minio_url, monkeypatch
):
    libckpt.save(STATE, bucket.make_uri("last"))
    with libckpt.open(bucket.make_uri("last")) as checkpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", minio_url)
        monkeypatch.setenv("AWS_SESSION_TOKEN", "other-token")
        proxy.respond = lambda _: make_error_response(400, "ExpiredToken")
        with pytest.raises(libckpt.FileSystemError, match="expired"):
            checkpoint.slice("weight")[:]
    assert not any("x-amz-security-token" in request.headers for request in proxy.requests)
