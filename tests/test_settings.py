"""The environment variables, and what a wrong value is told."""

import pytest

from moelora_plugin import settings
from moelora_plugin.entry import register_vllm
from moelora_plugin.errors import SetupError
from moelora_plugin.settings import CpuMode


@pytest.fixture(autouse=True)
def nothing_set(monkeypatch):
    for name in ("MOELORA", "MOELORA_CPU", "MOELORA_POOL_GB", "MOELORA_HOST_GB", "VLLM_PLUGINS"):
        monkeypatch.delenv(name, raising=False)


def test_defaults():
    assert not settings.is_selected()
    assert settings.cpu_mode() is CpuMode.OFF
    assert settings.pool_bytes() is None
    assert settings.cpu_bytes() is None


@pytest.mark.parametrize(
    ("moelora", "plugins", "selected"),
    [
        ("1", "", True),
        (" True\r", "", True),
        ("", "moelora", True),
        ("", "other,moelora", True),
        ("", "moelora_extras", False),
        ("0", "moelora", False),
        ("off", "moelora", False),
    ],
)
def test_selection(monkeypatch, moelora, plugins, selected):
    monkeypatch.setenv("MOELORA", moelora)
    monkeypatch.setenv("VLLM_PLUGINS", plugins)
    assert settings.is_selected() is selected


@pytest.mark.parametrize(
    ("value", "mode"),
    [
        ("", CpuMode.OFF),
        ("0", CpuMode.OFF),
        ("1", CpuMode.TORCH),
        ("yes", CpuMode.TORCH),
        ("Interpret", CpuMode.INTERPRET),
    ],
)
def test_cpu_mode(monkeypatch, value, mode):
    monkeypatch.setenv("MOELORA_CPU", value)
    assert settings.cpu_mode() is mode


@pytest.mark.parametrize(("value", "size"), [("2", 2 * 2**30), (" 0.5 ", 2**29), ("", None)])
def test_the_pool_is_sized_in_gibibytes(monkeypatch, value, size):
    monkeypatch.setenv("MOELORA_POOL_GB", value)
    assert settings.pool_bytes() == size


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("MOELORA", "2", "set it to 1 or 0"),
        ("MOELORA_CPU", "interpreter", "set it to 1, interpret or 0"),
        *(("MOELORA_READ_TIMEOUT", value, "positive number of seconds") for value in ("0", "1m")),
        *(
            (name, value, "a positive number of GiB")
            for name in ("MOELORA_POOL_GB", "MOELORA_HOST_GB")
            for value in ("0", "-1", "8gb", "7,5", "nan", "inf", "1e300")
        ),
    ],
)
def test_a_wrong_value_stops_the_start_with_the_remedy(monkeypatch, name, value, remedy):
    monkeypatch.setenv("MOELORA", "1")
    monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=f"{name}='{value}'.*{remedy}"):
        register_vllm()


def test_expert_bits(monkeypatch):
    for value, is_int8 in (("", False), ("16", False), (" 8\r", True)):
        monkeypatch.setenv("MOELORA_EXPERT_BITS", value)
        assert settings.has_int8_experts() is is_int8
    monkeypatch.setenv("MOELORA_EXPERT_BITS", "fp8")
    with pytest.raises(SetupError, match=r"MOELORA_EXPERT_BITS='fp8'.*8 or 16"):
        settings.has_int8_experts()
