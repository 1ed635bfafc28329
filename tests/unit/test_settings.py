import datetime
import random
import string
import sys
from unittest.mock import Mock

import pytest

from zoo_cluster import ConfigError, RayContext
from zoo_cluster.driver.cluster_spec import build_cluster_spec
from zoo_cluster.driver.config import SettingsSources
from zoo_cluster.utils import resource_to_bytes
from zoo_cluster.wire import properties, settings
from zoo_cluster.wire.units import parse_spark_size, parse_time

SAMPLES = {
    "preload": ("pandas, ray.data", ("pandas", "ray.data")),
    "groups": ('{"gpu": {"ray_node_gpus": 1}}', {"gpu": {"ray_node_gpus": 1}}),
    "num_ray_nodes": ("2:8", (2, 8)),
    "ray_node_memory": ("2 GB", 2 * 10**9),
    "object_store_memory": ("512MiB", 2**29),
    "head": ("Driver", "driver"),
    "environment": ("Executor", "executor"),
    "encryption": ("ON", "on"),
    "spilling": ("Off", "off"),
    "slots": ("RESERVE", "reserve"),
    "env": ('{"A": "b c"}', {"A": "b c"}),
    "extra_params": ('{"num-cpus": 3}', {"num-cpus": 3}),
    "port_range": ("20000:20999", (20000, 20999)),
    "recovery": ("scale_in, wait", ("wait", "scale_in")),
}


def sample(name):
    default, parse = settings.DEFINITIONS[name]["default"], settings.DEFINITIONS[name]["parse"]
    if isinstance(default, bool):
        return str(not default), not default
    return SAMPLES.get(name) or ("7", parse("7"))


@pytest.mark.parametrize("name", settings.DEFINITIONS)
def test_every_setting_works_as_argument_property_and_line(name):
    text, value = sample(name)
    assert value != settings.DEFINITIONS[name]["default"]
    layers = [
        settings.from_arguments({name: text}),
        settings.from_spark_conf({f"spark.zoo.{name}": text}),
        settings.from_file(f"spark.zoo.{name} {text}".encode(), "f"),
        settings.from_file(f"{name}={text}".encode(), "f"),
    ]
    assert [getattr(settings.merge(layer), name) for layer in layers] == [value] * 4


def test_an_argument_beats_the_file_which_beats_the_conf(tmp_path):
    (path := tmp_path / "zoo.conf").write_text("lease_ttl 20\nidle_timeout 20\nenv.B file")
    conf = {f"spark.zoo.{name}": "10" for name in ("lease_ttl", "idle_timeout", "max_restarts", "env.A")}
    merged = SettingsSources(conf, settings.from_arguments({"config": path, "lease_ttl": 40})).settings
    assert (merged.lease_ttl, merged.idle_timeout, merged.max_restarts, merged.start_timeout) == (40, 20, 10, 300)
    assert merged.env == {"A": "10", "B": "file"}


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("50b", 50),
        ("100k", 10**5),
        ("250m", 25 * 10**7),
        ("30g", 3 * 10**10),
        ("2G", 2 * 10**9),
        ("1.5g", 15 * 10**8),
        (" 1 KiB", 1024),
        (77, 77),
        (1e9, 10**9),
        (None, None),
    ],
)
def test_sizes(text, size):
    assert resource_to_bytes(text) == size


def test_times_and_sparks_own_sizes():
    assert [parse_time(each) for each in ("90s", "2m", "1.5 h", 3, "250ms", datetime.timedelta(days=1))] == [
        90,
        120,
        5400,
        3,
        0.25,
        86400,
    ]
    assert [parse_spark_size(each) for each in ("2g", "512", "512MB")] == [2**31, 2**29, 2**29]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"leas_ttl": 3}, "Did you mean lease_ttl"),
        ({"object_store_memory": "lots"}, "object_store_memory: 'lots' is not a size"),
        ({"object_store_memory": "50b"}, "at least 75MiB"),
        ({"num_ray_nodes": -1}, "num_ray_nodes"),
        ({"num_ray_nodes": True}, "num_ray_nodes"),
        ({"num_ray_nodes": "4:2"}, "backwards"),
        ({"slots": "reserved"}, "Did you mean reserve"),
        ({"lease_ttl": float("nan")}, "not a time"),
        ({"env": {"A=B": "c"}}, "environment variable"),
        ({"redis_port": 6379, "port_range": "20000:20999"}, "outside port_range"),
        ({"config": "/no/such/file"}, "cannot read /no/such/file"),
        ({"sc": "local"}, "must be a SparkContext"),
    ],
)
def test_a_bad_argument_is_named(arguments, said):
    with pytest.raises(ValueError, match=said) as raised:
        RayContext(**arguments)
    assert raised.type is ConfigError


def test_a_bad_line_is_named():
    with pytest.raises(
        ConfigError, match="zoo.conf, line 3: there is no setting 'idle_timout'. Did you mean idle_timeout"
    ):
        settings.from_file(b"# note\r\nspark.master yarn\r\nspark.zoo.idle_timout 3\r\n", "zoo.conf")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_read_the_same_however_they_were_saved(encoding, newline):
    lines = [
        "  SPARK.ZOO.Lease-TTL = 2m  ",
        "",
        "! note",
        "log_dir:\t'/tmp/café logs'",
        "recovery wait,\\",
        "   restart",
    ]
    expected = {"lease_ttl": 120, "log_dir": "/tmp/café logs", "recovery": ("wait", "restart")}
    assert settings.from_file(newline.join(lines).encode(encoding), "f") == expected


def test_a_bad_line_keeps_its_number_after_continued_lines():
    text = "recovery wait,\\\r\n  restart\r\r\\\n\n# note \\\nlease_ttl \\\n  soon\n"
    with pytest.raises(ConfigError, match="f, line 7: lease_ttl: 'soon' is not a time"):
        settings.from_file(text.encode(), "f")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("key = a\xa0b\xa0", "a\xa0b"),
        ("key a\\\n b\xa0c", "ab\xa0c"),
        (r"key \\users \u00e9 \ud83d\ude00", "\\users é 😀"),
        ("key value\\", "value"),
    ],
)
def test_a_line_reads_as_in_java(text, value):
    assert list(properties.parse(text, "f")) == [properties.PropertyLine(1, "key", value)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("env.A\xa0value", r"U\+00A0 NO-BREAK SPACE"),
        ("\xa0lease_ttl = 5", r"U\+00A0 NO-BREAK SPACE"),
        ("\ufeffspark.zoo.lease_ttl 5", r"U\+FEFF"),
        ("\x1a", r"U\+001A"),
        (r"log_dir C:\users", "four hex digits"),
        (r"env.A \ud83d", "half of a surrogate pair"),
    ],
)
def test_a_line_that_java_would_misread_is_refused_with_its_cause(line, cause):
    with pytest.raises(ConfigError, match=f"f, line 2: .*{cause}"):
        settings.from_file(f"verbose true\n{line}".encode(), "f")


def test_only_a_file_needs_the_properties_library(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "javaproperties", None)
    assert SettingsSources({"spark.zoo.lease_ttl": "5"}, {}).settings.lease_ttl == 5
    path = tmp_path / "zoo.conf"
    path.write_text("lease_ttl 5")
    with pytest.raises(ConfigError, match="pip install javaproperties"):
        RayContext(config=path)


def test_a_setting_reaches_the_nodes_by_its_name_alone():
    given = {"lease_ttl": 7, "temp_dir": "/x", "fast_start": False, "gcs_restart": True, "hook_timeout": 8}
    given |= {"health_interval": 9, "port_range": (20000, 20999), "env": {"A": "b"}, "preload": ["json"]}
    app = Mock(conf={}, configured_executors=2)
    spec = build_cluster_spec(settings.merge(settings.from_arguments(given)), app, "2.61.0", None)
    assert {name: getattr(spec, name) for name in given} == given


def test_a_file_of_a_later_format_is_refused():
    assert settings.from_file(b"spark.zoo.format_version 1", "f") == {}
    with pytest.raises(ConfigError, match="reads format_version 1"):
        settings.from_file(b"spark.zoo.format_version 2", "f")


def test_any_escaped_entry_reads_back():
    chance = random.Random(1)
    for _ in range(500):
        key, value = ("k" + "".join(chance.choices("ab =:#!\\\n\té😀", k=chance.randrange(8))) + "z" for _ in "kv")
        escape = lambda text: "".join({"\n": r"\n", "\t": r"\t"}.get(c, c if c.isalpha() else f"\\{c}") for c in text)  # noqa: E731
        text = f"{escape(key)}{chance.choice(['=', ' ', ' : '])}{escape(value)}"
        assert list(properties.parse(text, "f")) == [properties.PropertyLine(1, key, value)]


def test_noise_gives_a_value_or_a_config_error():
    chance, refused = random.Random(2), 0
    for _ in range(5000):
        noise = "".join(chance.choices(string.digits * 3 + string.printable + "²é\0\ud800", k=chance.randrange(7)))
        try:
            settings.merge(
                settings.from_file(f"{chance.choice(list(settings.DEFINITIONS))} {noise}".encode(errors="replace"), "f")
            )
        except ConfigError:
            refused += 1
    assert 1000 < refused < 5000


def test_secrets_stay_out_of_reprs_and_errors():
    assert "hunter2" not in repr(
        settings.merge(settings.from_arguments({"env": {"K": "hunter2"}, "redis_password": "hunter2"}))
    )
    with pytest.raises(ConfigError) as raised:
        settings.from_arguments({"env": '{"K": hunter2}'})
    assert "hunter2" not in str(raised.value)
