"""Times one-row requests to a scikit-learn pipeline, beside MLServer's scikit-learn runtime with its batching on.

Both get the same v2 request, and must give the library's own answer. MLServer lives in an environment of its own, with
the same release of scikit-learn as here:

    uv venv mlserver
    uv pip install --python mlserver/bin/python mlserver mlserver-sklearn httptools 'uvloop<0.22' scikit-learn==OURS
    python -m benchmarks.table_model --mlserver mlserver/bin/mlserver
"""

from __future__ import annotations

import argparse
import contextlib
import json
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas
import requests
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support.gateway import gateway
from support.rig import SCRIPTS, free_ports

from benchmarks import peers
from benchmarks.load import http_load, in_turns
from benchmarks.tables import LATENCY_CORNER, print_heading, print_row

_CALLERS = 32
_ROUTE = "/v2/models/churn/infer"
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mlserver", type=Path, required=True, help="MLServer's command")
    parser.add_argument("--seconds", type=int, default=2, help="of a round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        home = Path(folder)
        request, expected = _churn(home)
        subprocess.run([SCRIPTS / "envelopes", "pack", "churn.joblib"], cwd=home, check=True, capture_output=True)
        ours = stack.enter_context(gateway(home / "model_store", environment=_ONE_THREAD)).url
        contenders = {
            f"MLServer, batches of {_CALLERS}, {how}": (
                stack.enter_context(_mlserver(arguments.mlserver, home, workers)),
                "predict_proba",
            )
            for how, workers in (("in its own process", 0), ("one worker", 1))
        }
        loads = {}
        for name, (url, output) in {**contenders, "`envelopes serve`": (ours, "probabilities")}.items():
            body = {**request, "outputs": [{"name": output}]}
            answer = requests.post(url + _ROUTE, json=body, timeout=60).json()
            np.testing.assert_allclose(answer["outputs"][0]["data"], expected)
            headers = {"Content-Type": "application/json"}
            loads[name] = partial(http_load, url + _ROUTE, json.dumps(body).encode(), headers)
        measured = in_turns(loads, _CALLERS, arguments.seconds, arguments.rounds, warm_up_rounds=1)
    print_heading(LATENCY_CORNER, [f"one row, {_CALLERS} callers"])
    for name, measurement in measured.items():
        print_row(name, [measurement])


def _churn(home: Path) -> tuple[dict[str, Any], Any]:
    """Saves the model. Gives a request as MLServer's pandas codec writes it, and the library's answer to it."""
    random, count = np.random.default_rng(0), 2000
    table = pandas.DataFrame({name: random.normal(size=count) for name in ("age", "spend", "calls", "months")})
    table["plan"], table["region"] = random.choice(["basic", "plus", "pro"], count), random.choice([*"NESW"], count)
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["plan", "region"]),
        (make_pipeline(SimpleImputer(), StandardScaler()), ["age", "spend", "calls", "months"]),
    )
    model = make_pipeline(columns, LogisticRegression()).fit(table, (table.plan == "basic") ^ (table.spend > 1))
    joblib.dump(model, home / "churn.joblib")
    text = {"datatype": "BYTES", "parameters": {"content_type": "str"}}
    inputs = [
        {"name": name, "shape": [1, 1], "data": [value], **(text if isinstance(value, str) else {"datatype": "FP64"})}
        for name, value in table.iloc[0].items()
    ]
    return {"parameters": {"content_type": "pd"}, "inputs": inputs}, model.predict_proba(table[:1])[0]


@contextlib.contextmanager
def _mlserver(command: Path, home: Path, workers: int) -> Iterator[str]:
    http_port, grpc_port = free_ports(2)
    (folder := home / f"mlserver-{workers}").mkdir()
    server = {"host": "127.0.0.1", "http_port": http_port, "grpc_port": grpc_port, "parallel_workers": workers}
    (folder / "settings.json").write_text(json.dumps({**server, "debug": False, "metrics_endpoint": None}))
    model = {"name": "churn", "implementation": "mlserver_sklearn.SKLearnModel"}
    model |= {"parameters": {"uri": str(home / "churn.joblib")}, "max_batch_size": _CALLERS, "max_batch_time": 0.005}
    (folder / "model-settings.json").write_text(json.dumps(model))
    variables, probe = {**_ONE_THREAD, "OTEL_SDK_DISABLED": "true"}, "/v2/models/churn/ready"
    with peers.running([command.absolute(), "start", "."], http_port, probe, variables, folder, 60) as (url, _):
        yield url


if __name__ == "__main__":
    main()
