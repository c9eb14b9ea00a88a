"""A bucket of which only one prefix is ours. It takes MinIO, since moto grants everything."""

import json
import shutil
import subprocess
from contextlib import suppress

import boto3
import pytest
import requests

from pipelines.features.rejects import to_parquet
from pipelines.storage import location
from tests.processes import free_port, kill_family, until
from tests.support import as_table, at, customers, import_, read, score, write
from tests.telling import columns_of, published, telling_model, valued

pytestmark = [pytest.mark.ray, pytest.mark.skipif(not shutil.which("minio"), reason="needs minio on the PATH")]
ONE_PREFIX = [
    {
        "Effect": "Allow",
        "Action": ["s3:ListBucket"],
        "Resource": ["arn:aws:s3:::shared"],
        "Condition": {"StringLike": {"s3:prefix": ["org/team/*"]}},
    },
    {
        "Effect": "Allow",
        "Action": ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"],
        "Resource": ["arn:aws:s3:::shared/org/team/*"],
    },
]


def is_ready(endpoint):
    with suppress(requests.ConnectionError):
        return requests.get(f"{endpoint}/minio/health/cluster", timeout=5).ok


@pytest.fixture
def prefix(tmp_path, monkeypatch):
    address, root = f"127.0.0.1:{free_port()}", "test-root"
    for name in ("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, root)
    for name in ("MINIO_UPDATE", "MINIO_BROWSER"):
        monkeypatch.setenv(name, "off")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
    location._filesystem.cache_clear()  # each test has its own endpoint for this bucket
    folders = ["--certs-dir", tmp_path / "certs", tmp_path / "minio"]
    minio = subprocess.Popen(["minio", "server", "--quiet", "--address", address, *folders])
    try:
        until(lambda: is_ready(f"http://{address}"), while_running=minio)
        admin, policy = boto3.Session(), json.dumps({"Version": "2012-10-17", "Statement": ONE_PREFIX})
        admin.client("s3").create_bucket(Bucket="shared")
        role = admin.client("sts").assume_role(
            RoleArn="arn:minio:iam:::role/any", RoleSessionName="team", Policy=policy
        )
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", role["Credentials"]["AccessKeyId"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", role["Credentials"]["SecretAccessKey"])
        monkeypatch.setenv("AWS_SESSION_TOKEN", role["Credentials"]["SessionToken"])
        yield at("s3://shared/org/team")
    finally:
        kill_family(minio)


def test_rights_on_one_prefix_are_enough(session, prefix, tmp_path):
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        at("s3://shared/org/another").require_writable()
    prefix.require_writable()
    assert not prefix.exists()
    import_(session, "probability", write(tmp_path / "a.parquet", customers()), str(prefix))
    assert len(read("probability", str(prefix))[0]) == 60
    (prefix / "a/b").write(b"x")
    (prefix / "a").delete_folder()
    assert (prefix.exists(), (prefix / "a").exists()) == (True, False)


def test_files_on_a_store_that_lists_milliseconds_are_read_and_their_rewrites_noticed(session, prefix):
    version = telling_model(session)
    for value in (1.0, 2.0):  # the same size, and all but at once
        (prefix / "in/a.parquet").write(to_parquet(as_table(columns_of(valued([1], value)))))
        score(session, version, str(prefix / "in"), "out")
        assert published("out") == [(1, value)]
