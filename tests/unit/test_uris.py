"""Who opens a URI, and what Java's errors become. Real connectors are tested in tests/yarn."""

import errno
import pickle
import random

import pytest

from zoo_cluster import ConfigError
from zoo_cluster.driver.spark import conf
from zoo_cluster.storage import location, overwriting, plain_paths, uris
from zoo_cluster.storage.filesystem import HadoopHandler
from zoo_cluster.storage.hadoop import gateway
from zoo_cluster.storage.hadoop.folder import HadoopFolder


@pytest.fixture
def connectors(monkeypatch, tmp_path):
    schemes = {"hdfs", "viewfs", "s3a", "abfss", "gs", "s3", "http", "file"}
    monkeypatch.setattr(HadoopFolder, "has_connector", lambda folder: folder._scheme in schemes)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    monkeypatch.setattr(uris, "MACHINE_NAME_FILE", str(tmp_path / "machine"))
    return schemes


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("hdfs://name:8020/a b/100%?", ("hdfs://name:8020", "/a b/100%?")),
        ("HDFS:///data", ("hdfs://", "/data")),
        ("hdfs:/data", ("hdfs://", "/data")),
        ("s3a://bucket", ("s3a://bucket", "/")),
        ("abfss://box@account.example/x", ("abfss://box@account.example", "/x")),
        ("gs://bucket/x", ("gs://bucket", "/x")),
        ("gs://anonymous@bucket/x", None),
        ("s3://bucket/x", None),
        ("http://host/x", None),
        ("file:///x", None),
        ("az://box/x", None),
        ("/data/a:/b", None),
        ("data", None),
    ],
)
def test_who_opens_a_uri(connectors, uri, expected):
    assert uris._for_spark(uri) == expected


def test_google_storage_stays_with_pyarrow_unless_only_spark_can_use_it(connectors, monkeypatch, tmp_path):
    (tmp_path / "machine").write_text("Google Compute Engine\n")
    assert uris._for_spark("gs://bucket/x") is None
    (tmp_path / "machine").unlink()
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "key.json")
    assert uris._for_spark("gs://bucket/x") is None
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    connectors.remove("gs")
    assert uris._for_spark("gs://bucket/x") is None


def test_an_unknown_scheme_is_named_without_its_signature(connectors):
    with pytest.raises(ConfigError, match="no connector for ceph") as raised:
        uris.open_uri("ceph://pool/x?signature=hidden")
    assert "hidden" not in str(raised.value)


@pytest.mark.parametrize(
    ("path", "is_plain"), [("hdfs:/data", False), ("s3://a", False), ("a:b/c", True), ("/a:/b", True)]
)
def test_a_uri_without_an_authority_is_no_plain_path(path, is_plain):
    assert (plain_paths._plain(path) == path) is is_plain


@pytest.mark.parametrize(
    ("read", "emptied", "is_lost"),
    [
        ("/t", "/t/", True),
        ("/t/a.csv", "/t", True),
        ("/t", "/t/k=1", True),
        ("/t", "/t/out", False),
        ("/t2", "/t", False),
    ],
)
def test_which_overwrites_would_delete_the_input(read, emptied, is_lost):
    assert overwriting.overlaps(read, emptied) is is_lost


def test_any_path_passes_unchanged():
    rng = random.Random(0)
    for _ in range(500):
        path = "/" + "".join(rng.choices("ab /:%?#@*é\n", k=rng.randrange(12)))
        assert uris._split(f"hdfs://name{path}") == ("hdfs://name", path)


def test_a_stored_file_system_of_version_2_opens():
    stored = b"czoo_cluster.storage.filesystem\nunpickle_hadoop\n(I2\nVhdfs://name\ntR."
    assert pickle.loads(stored) == pickle.loads(pickle.dumps(HadoopHandler("hdfs://name"))) != HadoopHandler("hdfs://")


@pytest.mark.parametrize(
    ("classes", "messages", "code"),
    [
        (["java.io.IOException", "java.nio.file.AccessDeniedException"], ["denied", "403"], errno.EACCES),
        (["a.SecretManager$InvalidToken"], ["token (owner=me) is expired"], gateway.NO_CREDENTIALS),
        (["IOException", "AccessControlException"], ["x", "Client cannot authenticate via:[TOKEN]"], errno.EKEYEXPIRED),
        (["java.lang.IllegalArgumentException"], ["odd\n\tat a.stack"], errno.EIO),
    ],
)
def test_javas_errors_become_pythons_without_a_stack_or_a_token(classes, messages, code):
    error = gateway._error_of(classes, messages)
    assert error.errno == code
    assert "owner=" not in str(error)
    assert "a.stack" not in str(error)


def test_what_spark_adds_to_hadoop():
    given = {"spark.hadoop.fs.a": "1", "spark.hadoop.fs.b": "1", "fs.b": "2", "spark.jars": "/a.jar, local:///b.jar"}
    assert conf.hadoop_properties(given) == {"fs.a": "1", "fs.b": "2"}
    assert conf.jars_on_every_host(given) == ["/b.jar"]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("viewfs:/user/me", "viewfs:///user/me"), ("hdfs://name/x", "hdfs://name/x"), ("/a:/b", "/a:/b")],
)
def test_a_uri_without_an_authority_is_no_local_folder(setting, expected):
    assert location.resolve(setting) == expected
