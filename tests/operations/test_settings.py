"""What a config.properties decides, and what is said about the rest, with no server."""

from pathlib import Path

import click
import pytest
from support.rollouts import pack, saying

from envelopes._cli.serve import options_of
from envelopes._engine import console
from envelopes._engine.errors import LaunchError
from envelopes._server.run.configuration import warnings_about
from envelopes._server.run.options import Options
from envelopes._server.run.preparation import prepare

OPEN = "model_store=store\ndisable_token_authorization=true\n"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("settings")
    for version in ("1", "2"):
        pack(home / "store", saying(version), version, f"{version}.mar")
    return home


@pytest.fixture
def dropped_in(home, monkeypatch):
    def prepared(text, **flags):
        (home / "config.properties").write_text(text)
        try:
            return prepare(Options(drop_in=True, given=frozenset(flags), **flags))
        finally:
            console.flush()

    monkeypatch.chdir(home)
    return prepared


def test_torchserves_own_defaults(dropped_in):
    prepared = dropped_in(OPEN)
    options, drop_in = prepared.options, prepared.drop_in
    assert (options.http_port, options.management_port, drop_in.metrics.port, options.grpc_port) == (
        8080,
        8081,
        8082,
        7070,
    )
    assert (prepared.first.plans, drop_in.is_plain, drop_in.may_change_models) == ([], True, False)
    assert (prepared.properties["decode_input_request"], prepared.properties["job_queue_size"]) == ("true", "100")


@pytest.mark.parametrize(
    ("listed", "loaded"),
    [("all", ["m 2", "m 1"]), ("1.mar, 2.mar", ["m 1", "m 2"]), ("a=/x/2.mar", ["a 2"]), ("standalone", [])],
)
def test_load_models_gives_the_default_first(dropped_in, listed, loaded):
    assert [f"{plan.name} {plan.version}" for plan in dropped_in(f"{OPEN}load_models={listed}").first.plans] == loaded


def test_each_address_has_tls_or_not_and_grpc_stays_on_loopback(dropped_in):
    prepared = dropped_in(f"{OPEN}inference_address=https://0.0.0.0\ncertificate_file=c.pem\nprivate_key_file=k.pem")
    options, drop_in = prepared.options, prepared.drop_in
    assert (options.http_port, options.tls_cert, drop_in.grpc_host) == (443, Path("c.pem"), "127.0.0.1")
    assert (drop_in.inference_uses_tls, drop_in.management_uses_tls, drop_in.metrics.uses_tls) == (True, False, False)


def test_a_client_ca_is_for_every_port(dropped_in):
    text = f"{OPEN}management_address=https://127.0.0.1\ncertificate_file=c.pem\nprivate_key_file=k.pem"
    drop_in = dropped_in(text, tls_client_ca=Path("ca.pem")).drop_in
    assert (drop_in.inference_uses_tls, drop_in.management_uses_tls, drop_in.metrics.uses_tls) == (True, True, True)


def test_variables_count_only_where_torchserve_takes_them(dropped_in, monkeypatch):
    monkeypatch.setenv("TS_SERVICE_ENVELOPE", "kserve")
    monkeypatch.setenv("TS_DISABLE_TOKEN_AUTHORIZATION", "")
    assert dropped_in(OPEN).drop_in.is_plain
    with pytest.raises(LaunchError, match="would ask for tokens"):
        dropped_in(OPEN + "enable_envvars_config=true")


def test_a_switch_that_is_neither_true_nor_false_is_named(dropped_in, capfd):
    assert not dropped_in(f"{OPEN}enable_model_api=true \ninstall_py_dep_per_model=yes").drop_in.may_change_models
    named = [line.partition(", which counts as false")[0] for line in capfd.readouterr().err.splitlines()]
    assert named[:2] == ["enable_model_api is 'true '", "install_py_dep_per_model is 'yes'"]


def test_settings_for_a_version_that_is_not_there_are_named(dropped_in, capfd):
    dropped_in(OPEN + 'load_models=1.mar\nmodels={"m": {"1": {"batchSize": 2}, "1.0": {"batchSize": 4}}}')
    assert "has settings for m 1.0, but" in capfd.readouterr().err


def test_a_flag_beats_the_file_and_the_key_is_named(dropped_in, capfd):
    assert dropped_in(f"{OPEN}grpc_inference_port=1", grpc_port=2).options.grpc_port == 2
    assert "no effect here: grpc_inference_port." in capfd.readouterr().err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("model_store=store", "--api-key-file and --management-key-file"),
        ("model_store=store\ndisable_token_authorization=true ", "disable_token_authorization is 'true '"),
        (OPEN + "keystore=keystore.p12", "keystore.p12.*--tls-cert"),
        (OPEN + "management_address=https://127.0.0.1:8444", "certificate_file"),
        (OPEN + "inference_address=unix:/run/ts.sock", "inference_address must be"),
        (OPEN + "management_address=http://127.0.0.1:8080", "a port each"),
        (OPEN + "load_models=3.mar", "3.mar"),
        (OPEN + "load_models=http://127.0.0.1/m.mar", "has a URL"),
        ("disable_token_authorization=true", "model_store"),
    ],
)
def test_what_it_refuses_to_start_on(dropped_in, text, words):
    with pytest.raises(LaunchError, match=words):
        dropped_in(text)


@pytest.mark.parametrize(("is_native", "named"), [(True, ", vmargs."), (False, ".")])
def test_a_key_is_honoured_or_named(is_native, named):
    own = {"vmargs": "-Xmx1g", "job_queue_size": "5", "job_que_size": "5", "plugins_path": "/p"}
    own["model_snapshot"] = '{"models": {"m": {"1.0": {"marName": "m.mar", "responseTimeOut": 9}}}}'
    own["models"] = '{"m": {"1.0": {"batchSize": 2, "batchsize": 2}}}'
    warning, _ = warnings_about(own, Options(), is_native)
    unused = "batchsize (in models), job_que_size, plugins_path, responseTimeOut (in model_snapshot)"
    assert warning.endswith(f"no effect here: {unused}{named}")


def test_tls_and_tokens_get_warnings_of_their_own():
    own = {"inference_address": "https://127.0.0.1:8443", "keystore_pass": "secret", "token_expiration_min": "5"}
    tls, tokens = warnings_about(own, Options(), True)
    assert ("keystore_pass" in tls, "--tls-cert" in tls, "secret" in tls) == (True, True, False)
    assert ("token_expiration_min" in tokens, "--api-key-file" in tokens) == (True, True)
    (plain,) = warnings_about(own, Options(tls_cert=Path("c"), api_key_file=Path("k")), True)
    assert all(key in plain for key in own)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--ncs", "needs --drop-in"),
        ("--drop-in --stop", "SIGTERM"),
        ("--drop-in --ncs --state-file s.json", "leave one out"),
        ("--idle-seconds 5", "goes with --autoscale or --on-demand"),
        ("--on-demand --engine torchserve", "need the native engine"),
    ],
)
def test_flags_that_would_have_no_effect_are_refused(words, message):
    with pytest.raises(click.ClickException, match=message):
        options_of(["--model-store", ".", *words.split()])


def test_torchserves_flags_are_honoured_or_named(dropped_in, capfd):
    words = "--drop-in --models 2.mar a=1.mar --enable-model-api --disable-token-auth --log-config x --ppath y"
    prepared = dropped_in("model_store=store\nload_models=1.mar", properties=options_of(words.split()).properties)
    assert [plan.name + plan.version for plan in prepared.first.plans] == ["a1", "m2"]
    assert prepared.drop_in.may_change_models
    assert "no effect here: log_config, plugins_path." in capfd.readouterr().err
