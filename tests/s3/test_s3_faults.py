"""Saves and restores through a proxy that fails the way networks and S3 do."""

import itertools
import os
import queue
import random
import signal
import threading
import time
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from support.rank_pool import start_process
from support.s3 import Response, make_error_response
from support.states import assert_same

import libckpt

BLOCK_BYTES = 512 << 10
MULTIPART_ELEMENT_COUNT = 10 << 20


def make_state(value, element_count=1000):
    return {"weight": torch.full([element_count], float(value)), "value": value}


def assert_whole(state):
    assert_same(state, make_state(state["value"], len(state["weight"])))


def flip_byte(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def throttle(request, forward):
    return make_error_response(503, "SlowDown")


def reset_connection(request, forward):
    return None


def lose_reply(request, forward):
    forward(request)


def truncate_body(request, forward):
    response = forward(request)
    return replace(response, sent_bytes=len(response.body) // 2)


def fail_inside_200(request, forward):
    is_completion = request.method == "POST" and "uploadId" in request.path
    return make_error_response(200, "InternalError") if is_completion else forward(request)


def corrupt_upload(request, forward):
    if request.method == "PUT" and request.body:
        request = replace(request, body=flip_byte(request.body))
    return forward(request)


def corrupt_download(request, forward):
    response = forward(request)
    # A request for a single block is the second read of that block, so it stays intact.
    if response.status == 206 and len(response.body) not in (1, BLOCK_BYTES):
        response.body = flip_byte(response.body)
    return response


@pytest.mark.parametrize(
    "fault",
    [
        throttle,
        reset_connection,
        lose_reply,
        truncate_body,
        fail_inside_200,
        corrupt_upload,
        corrupt_download,
    ],
)
def test_fault_on_first_attempt_of_every_request_is_survived(fault, proxy, bucket):
    uri = bucket.make_uri("last")
    libckpt.save(make_state(1), uri)
    seen = set()

    def respond(request):
        identity = request.method, request.path, request.headers.get("range")
        is_retry = identity in seen
        seen.add(identity)
        return proxy.forward(request) if is_retry else fault(request, proxy.forward)

    proxy.respond = respond
    state = {"weight": torch.rand(MULTIPART_ELEMENT_COUNT)}
    libckpt.save(state, uri)
    seen.clear()
    assert_same(libckpt.load(uri), state)
    assert len(bucket.list_keys()) == 2
    assert bucket.list_upload_keys() == []


def test_failed_commit_keeps_previous_checkpoint(proxy, bucket):
    uri = bucket.make_uri("last")
    libckpt.save(make_state(1), uri)
    proxy.respond = lambda request: (
        make_error_response(403, "AccessDenied") if request.is_commit() else proxy.forward(request)
    )
    with pytest.raises(libckpt.FileSystemError, match="denied"):
        libckpt.save(make_state(2), uri)
    assert_same(libckpt.load(uri), make_state(1))


def test_corrupt_object_is_reported(bucket):
    uri = bucket.make_uri("last")
    libckpt.save(make_state(1, 100_000), uri)
    (key,) = bucket.list_keys("last/part-")
    bucket.write_object(key, flip_byte(bucket.read_object(key)))
    with pytest.raises(libckpt.DamagedError, match="weight"):
        libckpt.load(uri)


def test_persistent_throttling_ends_at_the_timeout(proxy, bucket):
    proxy.respond = lambda _: make_error_response(503, "SlowDown")
    with pytest.raises(libckpt.FileSystemError, match="SlowDown"):
        libckpt.save(make_state(1), bucket.make_uri("last"), timeout=0.5)
    assert len(proxy.requests) < 20


@pytest.mark.parametrize("stalled_key", ["manifest.libckpt", "part-"])
@pytest.mark.parametrize("operation", ["save", "load"])
def test_sigint_interrupts_stalled_request(operation, stalled_key, proxy, bucket):
    uri = bucket.make_uri("last")
    state = make_state(1, MULTIPART_ELEMENT_COUNT)
    libckpt.save(state, uri)
    signal_counter, release = itertools.count(), threading.Event()
    has_timed_out = []

    def respond(request):
        if stalled_key not in request.path or request.method == "DELETE":
            return proxy.forward(request)
        if next(signal_counter) == 0:
            os.kill(os.getpid(), signal.SIGINT)
        has_timed_out.append(not release.wait(20))
        return Response(500)

    proxy.respond = respond
    with pytest.raises(KeyboardInterrupt):
        libckpt.save(state, uri) if operation == "save" else libckpt.load(uri)
    release.set()
    assert not any(has_timed_out)


def test_forked_child_uses_its_own_connections(bucket):
    uri = bucket.make_uri("last")
    libckpt.save({"step": 1}, uri)
    if (child := os.fork()) == 0:
        try:
            os._exit(any(libckpt.load(uri) != {"step": 1} for _ in range(10)))
        finally:
            os._exit(2)
    assert all(libckpt.load(uri) == {"step": 1} for _ in range(10))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("honors_conditions", [True, False])
def test_racing_writers_leave_one_whole_checkpoint(honors_conditions, proxy, bucket, capfd):
    def strip_conditions(request):
        response = proxy.forward(request)
        if response.status != 412:
            return response
        # The conditions are signed, so the request is repeated through botocore without them.
        key = request.path.split("/", 2)[2]
        reply = bucket.client.put_object(Bucket=bucket.name, Key=key, Body=request.body)
        return Response(headers={"etag": reply["ETag"]})

    if not honors_conditions:
        proxy.respond = lambda request: (
            strip_conditions(request) if request.method == "PUT" else proxy.forward(request)
        )
    uri = bucket.make_uri("last")
    libckpt.save(make_state(0), uri)
    assert ("ignores conditional writes" in capfd.readouterr().err) != honors_conditions
    unexpected_errors = []

    def save_repeatedly(value):
        for _ in range(3):
            try:
                libckpt.save(make_state(value), uri, local=True)
            except libckpt.BusyError:
                time.sleep(random.random() / 20)
            except Exception as error:
                unexpected_errors.append(error)

    writers = [threading.Thread(target=save_repeatedly, args=(value,)) for value in range(1, 9)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        try:
            assert_whole(libckpt.load(uri))
        except libckpt.ChangedError:
            continue
    assert unexpected_errors == []
    assert_whole(libckpt.load(uri))


def test_retried_removal_keeps_later_save(proxy, bucket, tmp_path):
    """MinIO ignores the condition of a DELETE request."""
    libckpt.save({"step": 2}, tmp_path / "later")
    later_manifest = (tmp_path / "later/manifest.libckpt").read_bytes()
    manifest_key, attempt_counter = "run/step-1/manifest.libckpt", itertools.count()

    def respond(request):
        is_removal = request.method == "DELETE" and request.path.endswith(manifest_key)
        if not is_removal or next(attempt_counter) > 0:
            return proxy.forward(request)
        bucket.write_object(manifest_key, later_manifest)
        return make_error_response(503, "SlowDown")

    proxy.respond = respond
    with libckpt.Manager(bucket.make_uri("run"), keep=1) as manager:
        for step in (1, 2):
            manager.save(step, {"step": step})
    assert bucket.read_object(manifest_key) == later_manifest


def test_removal_works_without_conditional_deletes(proxy, bucket):
    proxy.respond = lambda request: (
        make_error_response(501, "NotImplemented")
        if request.method == "DELETE" and "if-match" in request.headers
        else proxy.forward(request)
    )
    with libckpt.Manager(bucket.make_uri("run"), keep=1) as manager:
        for step in (1, 2):
            manager.save(step, {"step": step})
    assert bucket.list_keys("run/step-1/") == []


def save_once(environment, uri, format_name):
    os.environ.update(environment)
    libckpt.save({"weight": torch.ones(3 << 20)}, uri, format=format_name)


@pytest.mark.parametrize("format_name", ["ckpt", "safetensors"])
@pytest.mark.parametrize("query", ["?uploads", "?uploadId"], ids=["creation", "completion"])
def test_killed_writer_request_that_arrives_late_leaves_no_upload(
    query, format_name, proxy, bucket
):
    uri, delayed_requests = bucket.make_uri("last"), queue.Queue()

    def respond(request):
        if request.method != "POST" or query not in request.path:
            return proxy.forward(request)
        delayed_requests.put(request)
        return None

    proxy.respond = respond
    with start_process(save_once, dict(os.environ), uri, format_name):
        request = delayed_requests.get(timeout=120)
    state = {"weight": torch.zeros(1)}
    libckpt.save(state, uri, format=format_name)
    assert bucket.list_upload_keys() == []
    proxy.forward(request)
    assert len(bucket.list_upload_keys()) == (query == "?uploads")
    assert_same(dict(libckpt.load(uri)), state)
    libckpt.save(state, uri, format=format_name)
    assert bucket.list_upload_keys() == []


def save_forever(environment, uri, marker_path):
    os.environ.update(environment)
    for value in itertools.count(1):
        with suppress(libckpt.BusyError):
            libckpt.save(make_state(value, 5 << 20 if value % 2 == 0 else 1000), uri)
            marker_path.touch()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_killed_writers_leave_whole_checkpoint_and_are_cleaned_up(bucket, tmp_path):
    """The server may execute a killed writer's last request during the next save.

    That save then raises BusyError, or leaves the cleanup to the one after it.
    """
    uri, delays = bucket.make_uri("last"), random.Random(0)
    for index in range(int(os.environ.get("LIBCKPT_TEST_KILL_COUNT", 8))):
        marker_path = tmp_path / str(index)
        with start_process(save_forever, dict(os.environ), uri, marker_path):
            wait_until(marker_path.exists)
            time.sleep(delays.uniform(0, 0.2))
        assert_whole(libckpt.load(uri))

    def save_and_check_cleanup():
        with suppress(libckpt.BusyError):
            libckpt.save(make_state(0), uri)
        return len(bucket.list_keys()) == 2 and bucket.list_upload_keys() == []

    wait_until(save_and_check_cleanup)
