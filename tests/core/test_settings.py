import pytest
from support.wire import Echo, entry, error, v2

from envelopes._tensors.settings import Settings
from envelopes.testing import LocalModel


def test_the_archive_overrides_the_environment():
    settings = Settings.read({"max_rows": 5}, {"ENVELOPES_MAX_ROWS": "7", "ENVELOPES_STOCK": "True"})
    assert (settings.max_rows, settings.stock) == (5, True)


def test_a_variable_reaches_a_model_without_repacking(monkeypatch):
    monkeypatch.setenv("ENVELOPES_MAX_INPUTS", "1")
    assert "envelope.max_inputs" in error(LocalModel(Echo).send(v2(entry("a", [1]), entry("b", [1]))), 413)


def test_variables_that_kubernetes_sets_for_a_service_are_no_settings():
    assert (
        Settings.read(None, {"ENVELOPES_PORT": "tcp://10.0.0.1:80", "ENVELOPES_SERVICE_HOST": "10.0.0.1"}) == Settings()
    )


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"envelope": {"splitt": True}}, "envelope.splitt is not a setting; did you mean split"),
        ({"envelope": {"split": "maybe"}}, "envelope.split must be true or false, not 'maybe'"),
        ({"envelope": {"max_rows": 0}}, "envelope.max_rows must be a positive"),
        ({"envelope": "oip"}, "must hold settings"),
        ({"envelope": {"inputs": [{"name": "x", "datatype": "float32", "shape": [1]}]}}, "as FP32"),
        ({"envelope": {"inputs": [{"name": "x", "datatype": "FP32", "dims": [1]}]}}, r"envelope.inputs\[0\]"),
        ({"envelopes": {"split": True}}, "split in model-config.yaml must be under envelope:, not under envelopes:"),
        ({"Envelope": {"inputs": []}}, "not under Envelope:"),
        ({"handler": {"share_calls": False}}, "share_calls .* not under handler:"),
        ({"retry_alone": False}, "retry_alone in model-config.yaml must be indented"),
        ({"envelope": None, "split": True}, "split in model-config.yaml must be indented"),
        ({"continuousBatching": True}, "continuousBatching cannot run behind an envelope"),
    ],
)
def test_a_wrong_setting_fails_the_load(config, words):
    with pytest.raises(ValueError, match=words):
        LocalModel(Echo, config=config)


def test_a_key_that_may_be_the_handlers_own_only_gets_a_warning(caplog):
    LocalModel(Echo, config={"split": "test", "handler": {"enabled": True}})
    assert [record.getMessage().split()[0] for record in caplog.records] == ["split"]


def test_a_misspelt_variable_fails_the_load(monkeypatch):
    monkeypatch.setenv("ENVELOPES_MAX_ROW", "1")
    with pytest.raises(ValueError, match="ENVELOPES_MAX_ROW is not a setting"):
        LocalModel(Echo)
