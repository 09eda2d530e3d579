"""TreeTransaction on a real S3 server, with the responses and races that can lose files."""

from contextlib import closing
from urllib.parse import unquote

import pytest
from support.s3 import Response, make_error_response

import libckpt
from libckpt._core import storage


def write_tree(bucket, contents, old_names=()):
    with closing(storage.begin_tree_transaction(bucket.make_uri("tree"))) as transaction:
        prefix = transaction.get_output_path().removeprefix(bucket.make_uri(""))
        for name, body in contents.items():
            bucket.write_object(f"{prefix}/{name}", body)
        transaction.commit(list(old_names), "index")


def read_tree(bucket):
    return {key.removeprefix("tree/"): bucket.read_object(key) for key in bucket.list_keys()}


def replace_as_successor(bucket, contents):
    """Has the effect of a writer that revokes the lease, deletes all objects and saves."""
    for key in bucket.list_keys():
        bucket.client.delete_object(Bucket=bucket.name, Key=key)
    for name, body in contents.items():
        bucket.write_object(f"tree/{name}", body)


def add_listed_entry(proxy, entry):
    """Adds the XML `entry` to listings of tree/. AWS accepts keys that MinIO rejects."""

    def respond(request):
        response = proxy.forward(request)
        if unquote(request.path).endswith("prefix=tree/") and "list-type" in request.path:
            end_tag = b"</ListBucketResult>"
            return Response(body=response.body.replace(end_tag, entry.encode() + end_tag))
        return response

    proxy.respond = respond


def test_directory_markers_are_kept_by_overwrite_and_deleted_by_removal(bucket):
    for key in ("tree/", "tree/logs/", "tree-2/index"):
        bucket.write_object(key, b"")
    write_tree(bucket, {"index": b"1", "config": b"same", "data-1": b"1"})
    contents = {"index": b"2", "config": b"same", "data-2": b"2"}
    write_tree(bucket, contents, ["index", "config", "data-1"])
    assert read_tree(bucket) == contents | dict.fromkeys(["", "logs/", "tree-2/index"], b"")
    storage.remove_tree(bucket.make_uri("tree"), ["index"])
    assert bucket.list_keys() == ["tree-2/index"]


def test_removal_of_key_with_doubled_slash_stays_below_the_tree(proxy, bucket):
    write_tree(bucket, {"index": b"1"})
    bucket.write_object("notes", b"user")
    add_listed_entry(proxy, f"<Contents><Key>tree//{bucket.name}/notes</Key></Contents>")
    respond_with_listing = proxy.respond
    proxy.respond = lambda request: (
        make_error_response(404, "NoSuchKey")
        if "//" in request.path
        else respond_with_listing(request)
    )
    storage.remove_tree(bucket.make_uri("tree"), ["index"])
    assert bucket.list_keys() == ["notes"]


def test_listing_omits_dot_components(proxy, bucket):
    bucket.write_object("tree/index", b"1")
    add_listed_entry(
        proxy,
        "".join(
            f"<CommonPrefixes><Prefix>tree/{n}/</Prefix></CommonPrefixes>" for n in (".", "..")
        ),
    )
    assert list(map(str, storage.list_directory(bucket.make_uri("tree")))) == ["index"]


def test_unconfirmed_server_side_copy_is_not_trusted(proxy, bucket):
    write_tree(bucket, {"index": b"1", "data": b"1"})
    proxy.respond = lambda request: (
        Response(body=b" ") if "x-amz-copy-source" in request.headers else proxy.forward(request)
    )
    write_tree(bucket, {"index": b"2", "data": b"2"}, ["index", "data"])
    assert read_tree(bucket) == {"index": b"2", "data": b"2"}


@pytest.mark.parametrize("stalled_name", ["index", "data"])
def test_stalled_deletion_keeps_files_of_successor(stalled_name, proxy, bucket):
    write_tree(bucket, {"index": b"1", "config": b"same", "data": b"1"})
    expected = {"index": b"3", "config": b"same", "data": b"3"}
    stalled_requests = []

    def respond(request):
        is_stalled = request.method == "DELETE" and request.path.endswith(f"/tree/{stalled_name}")
        if is_stalled and not stalled_requests:
            stalled_requests.append(request)
            replace_as_successor(bucket, expected)
            return make_error_response(503, "SlowDown")
        return proxy.forward(request)

    proxy.respond = respond
    with pytest.raises(libckpt.BusyError):
        write_tree(bucket, {"index": b"2", "config": b"same", "data": b"2"}, expected)
    assert read_tree(bucket) == expected


def test_late_journal_of_revoked_removal_is_discarded(proxy, bucket):
    write_tree(bucket, {"index": b"1"})

    def respond(request):
        if request.method == "PUT" and request.path.endswith("/.libckpt-moving"):
            replace_as_successor(bucket, {"index": b"2"})
        return proxy.forward(request)

    proxy.respond = respond
    with pytest.raises(libckpt.BusyError):
        storage.remove_tree(bucket.make_uri("tree"), ["index"])
    assert storage.recover_trees(bucket.make_uri("tree")) == []
    assert read_tree(bucket) == {"index": b"2"}
