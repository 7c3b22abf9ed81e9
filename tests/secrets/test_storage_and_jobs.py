"""Credentials in a storage URI, and the values of variables, are neither shown nor stored."""

import json
import re
import shlex
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import fs

from tests.support import SCRIPTED
from tuner.errors import InputError, TunerError
from tuner.record.code.snapshot import take_snapshot
from tuner.spec.files.writer import as_yaml
from tuner.spec.search_file import load_search
from tuner.storage.store import open_store
from tuner.storage.uris import joined, with_encoded_credentials, without_secrets

SECRETS = ["hunter/two+2", "hunter@two", "12/hunter", "hun?ter#two", "hunter two'", "hunter%two:", "hunter%2Ftwo"]


def with_secret(uri, secret):
    return uri.replace("s3://", f"s3://KEYID:{secret}@")


def leaks(text):
    return re.findall(r"hunter|hun\b|two|KEYID", text)


@given(st.text(), st.sampled_from(["s3", "gs"]))
def test_no_secret_is_left_in_a_uri(secret, scheme):
    uri = f"{scheme}://KEYID:{secret}@bucket/runs?region=x"
    assert without_secrets(uri) == f"{scheme}://bucket/runs?region=x"
    assert without_secrets(shlex.join(["--storage", uri])) == f"--storage '{scheme}://bucket/runs?region=x'"


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("s3://bucket/me@work/runs?endpoint_override=host:9000", None),
        ("hdfs://host:8020/user/me@work", None),
        ("/data/a:b@c", None),
        ("s3://token@bucket/runs", "s3://bucket/runs"),
        ("s3://bucket/runs?secret_key=a/b&region=x", "s3://bucket/runs?secret_key=...&region=x"),
        ("s3://bucket/runs?endpoint_override=me:pw@host", "s3://bucket/runs?endpoint_override=host"),
    ],
)
def test_only_secrets_are_taken_out(uri, shown):
    assert without_secrets(uri) == (shown or uri)


@pytest.mark.parametrize("secret", SECRETS[:-1])
def test_a_secret_reaches_the_store_as_it_was_written(s3, secret):
    files, _ = fs.FileSystem.from_uri(with_encoded_credentials(with_secret(s3, secret)))
    encoded, _ = fs.FileSystem.from_uri(with_secret(s3, quote(secret, safe="")))
    assert files == encoded
    store = open_store(joined(with_secret(s3, secret), "me@work"))
    store.write("file", b"content")
    assert open_store(s3).read("me@work/file") == b"content"
    assert open_store(str(store)).read("file") == b"content"


@pytest.mark.parametrize("secret", [*SECRETS, "two@hunter/two"])
@pytest.mark.parametrize("mistake", [("s3://", "s4://"), ("?", "?typo=1&"), ("/runs", "-missing/runs")], ids=str)
def test_errors_do_not_show_a_secret(s3, secret, mistake, monkeypatch):
    monkeypatch.setattr("tuner.storage.store.RETRY_PAUSES", ())
    uri = s3.replace(*mistake).replace("://", f"://KEYID:{secret}@")
    with pytest.raises(TunerError) as raised:
        open_store(uri).write("file", b"")
    assert leaks(str(raised.value)) == []


@pytest.mark.parametrize(
    "changes",
    [
        {"storage": ["s3://KEYID:hunter two@bucket"]},
        {"environment": {"variables": ["TOKEN=hunter"]}},
        {"environment": {"variables": "TOKEN=hunter"}},
        {"environment": {"variables": [{"TOKEN": "hunter"}]}},
        {"environment": {"variables": {"TOKEN": ["hunter"]}}},
        {"environment": [{"variables": {"TOKEN": "hunter"}}]},
    ],
    ids=str,
)
def test_faults_in_a_search_file_do_not_show_a_secret(project, changes):
    with pytest.raises(InputError, match=next(iter(changes))) as raised:
        load_search(project.write(runs=[{}], **changes).file)
    assert leaks(str(raised.value).replace(str(project.folder), "")) == []


def test_files_with_the_secrets_of_a_search_are_not_copied(tmp_path):
    search = SCRIPTED | {"environment": {"variables": {"TOKEN": "hunter"}}}
    secret_files = {
        "other.yaml": as_yaml(search).encode(),
        "other.yaml.bak": as_yaml(search).encode(),
        "older/other.json": json.dumps(search).encode(),
        "windows.yml": as_yaml(search).encode("utf-16"),
        "broken.yaml": as_yaml(search).encode() + b"\t[",
        "start.sh": b"tune-run search.yaml environment.variables.TOKEN=hunter",
    }
    harmless_files = {
        "names.yaml": as_yaml(SCRIPTED | {"environment": {"variables": ["TOKEN"]}}).encode(),
        "plain.yaml": as_yaml(SCRIPTED | {"storage": "s3://bucket/me@work"}).encode(),
        "world.yaml": b"environment: {variables: {gravity: 9.8}}",
    }
    (tmp_path / "older").mkdir()
    for name, content in (secret_files | harmless_files).items():
        (tmp_path / name).write_bytes(content)
    assert set(take_snapshot(tmp_path).files) == {f"project/{name}" for name in harmless_files}
