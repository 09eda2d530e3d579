"""`ckpt doctor --path` with an s3:// URI."""

import os

from support.doctor import make_manual_variables, run_doctors


def test_doctor_saves_on_all_ranks_and_leaves_no_objects(bucket):
    aws_variables = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    processes = make_manual_variables(range(2), **aws_variables)
    for report in run_doctors(processes, "--path", bucket.make_uri("new")):
        assert report.errors == []
        assert "succeeded on all ranks" in report.get_check_text("path")
    assert bucket.list_keys() == []
