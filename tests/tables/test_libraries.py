"""A packed model of tables answers as its library does on `pandas.read_csv` of the same file."""

import io
import json
import pickle
import re
import sys
from pathlib import Path

import joblib
import lightgbm
import numpy as np
import pandas
import pytest
import sklearn
import skops.io
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier, RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.svm import LinearSVC
from tables.customers import AS_JSON, CLASSES, TABLE, TARGET, TEXT, assert_as_library, encoded, packed, scored

from envelopes._pack.errors import PackError
from envelopes.testing import message

NUMBERS = TABLE[["age", "fine", "is_new"]]
CATEGORIES = TABLE[["age", "my plan", "region", "zip", "spend", "is_new"]].astype(
    {"my plan": "category", "region": "category", "zip": "int32"}
).astype({"zip": "category"})  # fmt: skip
FEW_TREES = {"n_estimators": 12, "n_jobs": 1}
LEAFY = {**FEW_TREES, "min_child_samples": 2, "min_data_per_group": 2, "verbose": -1}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(model, library, table, text=None):
    """The whole file, and its first rows as the requests of one batch."""
    text = text or table.to_csv(index=False)
    assert_as_library(scored(model, text), library, table)
    header, *rows = text.splitlines()
    replies = model.send_batch([message(f"{header}\n{row}\n", AS_JSON) for row in rows[:8]])
    for at, answer in enumerate(reply.json() for reply in replies):
        assert_as_library(answer if isinstance(answer, dict) else {"prediction": answer}, library, table[at : at + 1])


def pickled(model, name):
    Path(name).write_bytes(pickle.dumps(model))


@pytest.mark.parametrize(
    ("estimator", "target", "file", "save", "sample"),
    [
        (LogisticRegression(), CLASSES, "m.joblib", joblib.dump, TEXT),
        (LinearSVC(), TARGET % 2 == 0, "m.pkl", pickled, None),
        (Ridge(), TARGET, "m.skops", skops.io.dump, "".join(TEXT.splitlines(True)[:2])),
        (RandomForestRegressor(5), np.c_[TARGET, -TARGET], "m.pkl.gz", joblib.dump, None),
        (xgboost.XGBClassifier(**FEW_TREES), TARGET % 3, "m.joblib", joblib.dump, None),
        (lightgbm.LGBMClassifier(**LEAFY), CLASSES, "m.joblib", joblib.dump, TEXT),
    ],
    ids=["classes", "no-probabilities", "one-row-sample", "two-targets", "xgboost", "lightgbm"],
)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_a_pipeline_over_every_kind_of_column(estimator, target, file, save, sample):
    save(pipeline := encoded(estimator).fit(TABLE, target), file)
    check(model := packed(file, sample=sample), pipeline, TABLE, TEXT)
    assert "alone" not in model.notes


@pytest.mark.parametrize(
    ("estimator", "target", "file", "has_sample"),
    [
        (xgboost.XGBClassifier(enable_categorical=True, **FEW_TREES), TARGET % 3, "m.json", True),
        (xgboost.XGBRegressor(enable_categorical=True, **FEW_TREES), TARGET, "m.ubj", True),
        (xgboost.XGBClassifier(enable_categorical=True, **FEW_TREES), TARGET % 2, "m.joblib", True),
        (lightgbm.LGBMClassifier(**LEAFY), TARGET % 2, "m.txt", True),
        (lightgbm.LGBMClassifier(**LEAFY), TARGET % 3, "m.txt", True),
        (lightgbm.LGBMRegressor(**LEAFY), TARGET, "m.joblib", True),
        (HistGradientBoostingClassifier(max_iter=5, categorical_features="from_dtype"), CLASSES, "m.joblib", False),
    ],
)
def test_categories_keep_the_codes_of_their_training(estimator, target, file, has_sample):
    estimator.fit(CATEGORIES, target)
    if file.endswith(".joblib"):
        joblib.dump(estimator, file)
    else:
        getattr(estimator, "booster_", estimator).save_model(file)
    check(packed(file, sample=CATEGORIES.to_csv(index=False) if has_sample else None), estimator, CATEGORIES)


def test_a_bare_xgboost_booster_uses_all_its_trees_and_refuses_a_new_category():
    table = CATEGORIES.drop(columns="my plan")
    matrix = xgboost.DMatrix(table, TARGET % 2, enable_categorical=True)
    booster = xgboost.train({"objective": "binary:logistic"}, matrix, 6)
    booster.set_attr(best_iteration="1")
    booster.save_model("m.json")
    model = packed("m.json")
    found = scored(model, table.to_csv(index=False))["probabilities"]
    np.testing.assert_allclose(np.array(found)[:, 1], booster.predict(matrix), 1e-6)
    reply = model.send({"age": 3, "region": "moon", "zip": 501, "spend": None, "is_new": True})
    assert (reply.status, reply.json()["error"]) == (400, "column 'region': the model was trained with no 'moon'")


def test_xgboost_is_refused_where_its_categories_are_lost():
    xgboost.XGBRegressor(enable_categorical=True, **FEW_TREES).fit(CATEGORIES, TARGET).save_model("m.json")
    with pytest.raises(PackError, match="categories of 'my plan'; give a sample that has them all"):
        packed("m.json", sample=CATEGORIES[CATEGORIES["my plan"] != "åå"].to_csv(index=False))
    saved = json.loads(Path("m.json").read_text())
    del saved["learner"]["gradient_booster"]["model"]["cats"]
    Path("m.json").write_text(json.dumps({**saved, "version": [2, 1, 4]}))
    with pytest.raises(PackError, match="does not hold the categories of 'my plan'"):
        packed("m.json", sample=CATEGORIES.to_csv(index=False))


def test_lightgbm_with_ordered_categories_needs_a_sample():
    table = CATEGORIES.assign(region=CATEGORIES.region.cat.as_ordered())
    (estimator := lightgbm.LGBMRegressor(**LEAFY).fit(table, TARGET)).booster_.save_model("m.txt")
    with pytest.raises(PackError, match="--sample-input"):
        packed("m.txt")
    check(packed("m.txt", sample=table.to_csv(index=False)), estimator, table)


def test_a_model_of_numbers_needs_no_sample_and_keeps_every_digit():
    joblib.dump(estimator := lightgbm.LGBMRegressor(**LEAFY).fit(NUMBERS, NUMBERS.fine > 1), "m.joblib")
    assert np.ptp(estimator.predict(NUMBERS)) > 0.5
    check(packed("m.joblib"), estimator, NUMBERS)


def test_a_model_fitted_on_an_array_takes_a_matrix_or_the_samples_columns():
    matrix = NUMBERS.to_numpy(float)
    joblib.dump(estimator := LogisticRegression().fit(matrix, CLASSES), "m.joblib")
    assert_as_library(packed("m.joblib").infer({"input-0": matrix}), estimator, matrix)
    model = packed("m.joblib", sample=NUMBERS.to_csv(index=False))
    assert_as_library(scored(model, NUMBERS.iloc[:, ::-1].to_csv(index=False)), estimator, matrix)
    with pytest.raises(PackError, match="takes 3 columns by their order"):
        packed("m.joblib", sample=TEXT)


def test_a_model_that_was_trained_with_the_index_of_its_file():
    table = pandas.read_csv(io.StringIO(text := NUMBERS.to_csv()))
    joblib.dump(estimator := Ridge().fit(table, TARGET), "m.joblib")
    for sample in (None, text, table.to_csv(index=False)):
        check(model := packed("m.joblib", sample=sample), estimator, table, text)
        check(model, estimator, table)


def test_lightgbm_takes_the_names_with_spaces_that_it_was_trained_with():
    table = NUMBERS.rename(columns={"age": "my age"})
    joblib.dump(estimator := lightgbm.LGBMRegressor(**LEAFY).fit(table, TARGET), "m.joblib")
    check(packed("m.joblib"), estimator, table)


def test_targets_with_different_classes_each_have_their_probabilities():
    joblib.dump(forest := RandomForestClassifier(3).fit(NUMBERS, np.c_[TARGET % 2, TARGET % 3]), "m.joblib")
    answer = packed("m.joblib").infer(NUMBERS)
    for at, expected in enumerate(forest.predict_proba(NUMBERS)):
        np.testing.assert_allclose(answer[f"probabilities-{at}"], expected)


@pytest.mark.parametrize(("file", "save"), [("m.joblib", joblib.dump), ("m.pkl", pickled)])
def test_a_model_among_a_handlers_extra_files_tells_its_columns_too(file, save):
    save(pipeline := encoded(Ridge()).fit(TABLE, TARGET), file)
    Path("h.py").write_text(
        "import envelopes, joblib, pandas\n"
        "class H(envelopes.TensorHandler):\n"
        "    def predict(self, inputs):\n"
        f"        return joblib.load({file!r}).predict(pandas.DataFrame(inputs))\n"
    )
    assert_as_library(scored(packed("h.py", "--extra-files", file, sample=TEXT), TEXT), pipeline, TABLE)


def test_a_model_of_texts():
    texts = [*TABLE["my plan"][1:], ""]
    search = GridSearchCV(make_pipeline(TfidfVectorizer(), LogisticRegression()), {"logisticregression__C": [1]}, cv=2)
    joblib.dump(search.fit(texts, CLASSES), "m.joblib")
    assert_as_library(packed("m.joblib").infer({"text": texts}), search, texts)


def test_codes_that_were_learnt_as_text_stay_text():
    table = pandas.DataFrame({"zip": ["1234", "01234", "98101", " 7"] * 5})
    joblib.dump(pipeline := make_pipeline(OneHotEncoder(), Ridge()).fit(table, np.arange(20) % 4), "m.joblib")
    check(packed("m.joblib", sample="zip\n1234\n98101\n"), pipeline, table)


@pytest.mark.parametrize("header", ["age, plan", "age,plan"])
def test_a_space_after_a_comma_stays_if_the_model_was_trained_with_it(header):
    table = pandas.read_csv(io.StringIO(text := f"{header}\n" + "30, basic\n40, plus\n50, basic\n" * 3))
    joblib.dump(pipeline := make_pipeline(OneHotEncoder(), Ridge()).fit(table, np.arange(9) % 3), "m.joblib")
    check(model := packed("m.joblib", sample=text), pipeline, table, text)
    assert "a space after ','" in model.send("30, basic", AS_JSON).json()["error"]


@pytest.mark.parametrize(
    ("body", "dates"),
    [("table.joined.dt.day_of_week", ["joined"]), ("pandas.to_datetime(table.joined).dt.day_of_week", [])],
)
def test_dates_reach_the_users_code_as_it_takes_them(body, dates, monkeypatch):
    Path("weekdays.py").write_text(f"import pandas\ndef weekday(table):\n    return {body}.to_frame()\n")
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "weekdays", raising=False)
    table = pandas.read_csv(io.StringIO(text := TABLE[["joined"]].to_csv(index=False)), parse_dates=dates)
    pipeline = make_pipeline(FunctionTransformer(__import__("weekdays").weekday), Ridge()).fit(table, TARGET)
    joblib.dump(pipeline, "m.joblib")
    del sys.modules["weekdays"]
    with pytest.raises(PackError, match=r"types of the columns \['joined'\].*--sample-input"):
        packed("m.joblib", "--extra-files", "weekdays.py")
    model = packed("m.joblib", "--extra-files", "weekdays.py", sample=text)
    check(model, pipeline, table, text)
    assert "runs alone, because the model has code from outside" in model.notes
    if dates:
        assert "column 'joined' takes dates" in model.send({"joined": "01/02/2024"}).json()["error"]


def test_dates_that_were_learnt_as_categories():
    table = pandas.read_csv(io.StringIO(text := TABLE[["age", "joined"]].to_csv(index=False)), parse_dates=["joined"])
    pipeline = make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge()).fit(table, TARGET)
    joblib.dump(pipeline, "m.joblib")
    check(packed("m.joblib"), pipeline, table, text)


def test_pack_asks_for_what_it_lacks_and_says_what_it_leaves_out():
    columns = make_column_transformer((OneHotEncoder(), ["region"]))
    joblib.dump(make_pipeline(columns, Ridge()).fit(TABLE[["region", "my plan"]], TARGET), "m.joblib")
    with pytest.raises(PackError, match=r"\['my plan'\].*--sample-input"):
        packed("m.joblib")
    with pytest.raises(PackError, match=r"lacks the model's columns \['my plan'\]"):
        packed("m.joblib", sample="region,age\nEU,3\n")
    assert "does not take the sample's ['id', 'age'," in packed("m.joblib", sample=TEXT).notes
    joblib.dump({"model": Ridge()}, "m.joblib")
    with pytest.raises(PackError, match="holds a dict, which cannot predict"):
        packed("m.joblib")


def test_what_the_library_refuses_is_a_400_that_costs_no_other_request():
    joblib.dump(LinearRegression().fit(NUMBERS, TARGET), "m.joblib")
    rows = [{"age": age, "fine": 1.0, "is_new": True} for age in (30, None, 40.5)]
    replies = packed("m.joblib").send_batch(list(map(message, rows)))
    assert [reply.status for reply in replies] == [200, 400, 200]
    assert "['age'] lacks a value" in replies[1].json()["error"]


def test_a_skops_file_runs_nothing_but_the_libraries():
    skops.io.dump(make_pipeline(FunctionTransformer(re.escape), Ridge()), "m.skops")
    with pytest.raises(PackError, match=r"would run re\.escape"):
        packed("m.skops")


def test_another_release_is_named_by_pack_and_at_load(caplog, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sklearn.base, "__version__", "1.2.2")
        joblib.dump(Ridge().fit(NUMBERS, TARGET), "old.joblib")
    xgboost.XGBRegressor(**FEW_TREES).fit(NUMBERS, TARGET).save_model("new.json")
    Path("old.json").write_text(json.dumps({**json.loads(Path("new.json").read_text()), "version": [2, 1, 4]}))
    assert "saved by" not in packed("new.json").notes
    for file, words in [
        ("old.joblib", f"scikit-learn 1.2.2, and this is {sklearn.__version__}"),
        ("old.json", f"xgboost 2.1.4, and this is {xgboost.__version__}"),
    ]:
        assert words in packed(file).notes
        assert words in caplog.text
