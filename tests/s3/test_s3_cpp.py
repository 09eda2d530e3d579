"""The C++ tests of Storage and the Manager on a real S3 server. `make test` builds them."""

import json
import os
import subprocess

import pytest
from support.libtorch import BUILD_DIRECTORY


@pytest.mark.parametrize("suite", ["StorageConformance", "ManagerOnBackend"])
def test_cpp_suite_passes(suite, http_or_tls_bucket, tmp_path):
    report_path = tmp_path / "report.json"
    command = [BUILD_DIRECTORY / "tests/ckpt_tests", f"--gtest_filter=*{suite}.*/S3"]
    result = subprocess.run(
        [*command, f"--gtest_output=json:{report_path}"],
        env=os.environ | {"LIBCKPT_TEST_S3_URI": f"s3://{http_or_tls_bucket.name}"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads(report_path.read_text())["tests"] >= 3
    assert http_or_tls_bucket.list_keys()
