import csv
import io
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.wire import CSV, Echo, error, predicting

from envelopes import Schema
from envelopes._protocols import csv_format
from envelopes.testing import LocalModel

TABLE = pd.DataFrame({"age": [30], "height": [1.5], "city": ["Oslo"]})
COLUMNS = LocalModel(predicting(lambda inputs, _: inputs, Schema.from_samples(TABLE, TABLE)))
MATRIX = LocalModel(Echo)
AS_JSON = {**CSV, "Accept": "application/json"}


@pytest.mark.parametrize(
    "text",
    [
        "age,height,city\n31,1.75,Köln\n",
        "31,1.75,Köln",
        "\ufeffage,height,city\r\n\r\n31,1.75,Köln\r\n,,\r\n",
        '"age","height","city"\n"31","1.75","Köln"\n',
        "age;height;city\n31;1.75;Köln\n",
        "31\t1.75\tKöln\n",
        "People, 2024\n\nage,height,city\n31,1.75,Köln\n",
        " City , AGE, Height\nKöln, 31, 1.75\n",
        ",age,height,city\n0,31,1.75,Köln\n",
        "age,height,city\r31,1.75,Köln\r",
        "sep=;\nage;height;city\n31;1.75;Köln\n",
        "age,height,city,\n31,1.75,Köln\n",
        "age,,height,city,,\n31,,1.75,Köln,,\n",
        "Height\nage,height,city\n31,1.75,Köln\n",
        "City,Oslo\nage,height,city\n31,1.75,Köln\n",
    ],
)
def test_tables_as_people_save_them(text):
    assert COLUMNS.send(text, CSV).body.decode() == "age,height,city\n31,1.75,Köln\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("age,height,city\n\n31,tall,Oslo\n", "row 3, column 2 ('height'): 'tall' is not a number"),
        ("age;height;city\n31;1,75;Oslo\n", "decimal point"),
        ("age,height\n31,1.75\n", "lacks column 'city'"),
        ("age,height,city,shoe\n31,1.75,Oslo,44\n", "'shoe' is unknown"),
        ("31,1.75\n", "row 1 has 2 cells"),
        ("age,height,city,\n31,1.75,Oslo, Norway\n", "row 2 has 4 cells"),
        ("age,,height,city\n1,000,1.75,Oslo\n", "row 2 has a value in column 2"),
        ("31,1.75,Oslo".encode("utf-16-le"), "save it as UTF-8"),
        ('age,height,city\n31,1.75,"Oslo\n', "quotes"),
        ("age,height,city\n", "no rows"),
        ("31,1.75,Köln".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_bad_table_names_the_cause(text, words):
    assert words in error(COLUMNS.send(text, CSV), 400)


def test_a_charset_in_the_content_type_is_used():
    assert (
        "Köln"
        in COLUMNS.send(
            "31,1.75,Köln".encode("cp1252"), {"Content-Type": "text/csv; charset=windows-1252"}
        ).body.decode()
    )


@pytest.mark.parametrize(
    ("text", "matrix"),
    [
        ("1", [[1]]),
        ("1,2", [[1, 2]]),
        ("1\n2\n", [[1], [2]]),
        ("1;2.5\n3;4", [[1, 2.5], [3, 4]]),
        ("sep=;\n1;2", [[1, 2]]),
        ("1;NA\nnan;3", [[1, None], [None, 3]]),
        ("0,1,2", [[0, 1, 2]]),
        ("0.0,1,2\n3,4,5", [[0, 1, 2], [3, 4, 5]]),
        ("+1,.5", [[1, 0.5]]),
        ("a,b", [["a", "b"]]),
        ("rated; 5 stars", [["rated; 5 stars"]]),
        ("true;false", [[True, False]]),
        ("\t1\n\t3", [[None, 1], [None, 3]]),
        ("1\t\n2\t4\n", [[1, None], [2, 4]]),
    ],
)
def test_without_columns_csv_is_always_a_matrix(text, matrix):
    assert MATRIX.send(text, AS_JSON).json() == matrix


def test_large_matrices_round_trip():
    matrix = np.random.default_rng(0).standard_normal((40, 50), "float32")
    text = "\n".join(",".join(map(str, row)) for row in matrix)
    assert np.array_equal(np.loadtxt(MATRIX.send(text, CSV).body.splitlines(), "float32", delimiter=","), matrix)


def test_text_stays_text_in_a_spreadsheet():
    model = LocalModel(predicting(lambda inputs, _: [["=1+1", "-5", 'a,"b"\n']]))
    assert model.send("1", CSV).body == b'\'=1+1,-5,"a,""b""\n"\n'


def test_outputs_that_are_no_table_fall_to_the_next_type():
    model = LocalModel(predicting(lambda inputs, _: np.zeros((1, 2, 2), int)))
    assert model.send("1", CSV).json() == [[[0, 0], [0, 0]]]
    assert "not rows by columns" in error(model.send("1", {**CSV, "Accept": "text/csv"}), 406)


def taking(datatype, *shape):
    return LocalModel(Echo, config={"envelope": {"inputs": [{"name": "x", "datatype": datatype, "shape": [*shape]}]}})


TEXTS = taking("BYTES", -1)


def columns_of(**sample):
    schema = Schema.from_samples(pd.DataFrame({name: [value] for name, value in sample.items()}))
    return LocalModel(predicting(lambda inputs, _: inputs, schema))


@pytest.mark.parametrize(
    ("model", "text", "read"),
    [
        (
            COLUMNS,
            "Report, March, final\nage,height,city\n1,2,x\n,,\n3,4,y,\n",
            {"age": [1, 3], "height": [2, 4], "city": ["x", "y"]},
        ),
        (
            columns_of(question="q", context="c"),
            "Export,\ncontext,question\nC,Q",
            {"question": ["Q"], "context": ["C"]},
        ),
        (columns_of(review="r"), "review\n  two\nreview", ["  two", "review"]),
        (MATRIX, '1.0\n""\n3.0', [[1], [None], [3]]),
        (columns_of(a="", b=""), "Hi, you\tone\nBye, now\ttwo", {"a": ["Hi, you", "Bye, now"], "b": ["one", "two"]}),
        (columns_of(**{"0": 1, "1": 1}), "1,0\n0,1\n1,1", {"0": [1, 0, 1], "1": [0, 1, 1]}),
        (columns_of(**{"0": 1, "1": 1}), ",0,1\n0,5,6", {"0": [5], "1": [6]}),
        (COLUMNS, "1;2;a,b,c", {"age": [1], "height": [2], "city": ["a,b,c"]}),
        (taking("BYTES", -1), "X\nhi\nx", ["hi", "x"]),
        (taking("INT64", -1), "1000000000000000001.0\n1e3", [10**18 + 1, 1000]),
        (taking("UINT64", -1, 2), "18446744073709551615.00,1", [[2**64 - 1, 1]]),
        (columns_of(id=1, x=1.0), "9007199254740993,\n1,0.5", {"id": [2**53 + 1, 1], "x": [None, 0.5]}),
        (columns_of(name="", price=1.0), "sep=,\nAda;1,5", {"name": ["Ada;1"], "price": [5]}),
        (columns_of(country="", price=1.0), "NA,NA", {"country": ["NA"], "price": [None]}),
        (taking("BYTES", -1), "x; y\nz", ["x; y", "z"]),
        (MATRIX, "NA;Bo;", [["NA;Bo;"]]),
        (taking("FP32", -1), "x\n1\n2", [1, 2]),
        (TEXTS, '"late again, sadly"\n5" nails\n', ["late again, sadly", '5" nails']),
        (TEXTS, "first text\nsecond text", ["first text", "second text"]),
        (TEXTS, "review", ["review"]),
        (TEXTS, pd.DataFrame({"review": ["Fine, really.", "ok"]}).to_csv(), ["Fine, really.", "ok"]),
        (TEXTS, pd.Series(["Fine.", "ok"], index=[7, 3]).to_csv(), ["Fine.", "ok"]),
        (taking("BYTES", -1, 1), "x\nFine.", [["Fine."]]),
        (taking("FP32", -1), "price\n1\n2", [1, 2]),
        (taking("FP32", -1), "a,b\n1,2", [1, 2]),
        (taking("FP32", -1, 2), "Sales, 2024\na;b\n1;2", [[1, 2]]),
        (taking("FP32", -1, 2), "Unnamed: 0,a,b,\n7,1,2,", [[1, 2]]),
        (taking("FP32", -1, 2), ",0,1\n7,1.5,2.5", [[1.5, 2.5]]),
        (columns_of(a=1, b=1), ",0,1\n0,5,6", {"a": [5], "b": [6]}),
        (taking("FP32", -1, 2), ",2019,2020\n7,5,6", [[5, 6]]),
        (taking("FP32", -1, 2), ",1,\n5,6,", [[None, 1], [5, 6]]),
        (MATRIX, "Title\n1;2\n3;4", [[1, 2], [3, 4]]),
        (taking("BYTES", -1, 2), "a;b\nc;d", [["a", "b"], ["c", "d"]]),
    ],
)
def test_rows_are_neither_lost_nor_invented(model, text, read):
    assert model.send(text, AS_JSON).json() == read


@pytest.mark.parametrize(
    ("model", "text", "words"),
    [
        (columns_of(a=1.0, b=1.0), "a,b\n1.0,1.0\n,\n3.0,3.0", "row 3 has only empty cells"),
        (columns_of(question="q", context="c"), "context,query\nC,Q", "lacks column 'question'"),
        (columns_of(question="q", context="c"), "Export, March\ncontext,question\nC,Q", "row 1 above it could be data"),
        (columns_of(review="r"), "My export\nreview\ngood", "row 1 above it could be data"),
        (MATRIX, "1,2,\n3,4,", "every row ends with ','"),
        (MATRIX, "8\t\t", "every row ends with"),
        (columns_of(a=1.0, b=1.0), "a\tb\n1.0\t1.0\n\t\n3.0\t3.0", "row 3 has only empty cells"),
        (taking("INT64", -1, 2), "1;NA\n2;3", "row 1, column 2: 'NA' is not a whole number"),
        *[(columns_of(name="", price=1.0), f"Ada{one}1,5\nBo{one}2,25", "the separator could be") for one in ";|\t"],
        (columns_of(name="", price=1.0), "Ada;1.000,5", "the separator could be ',' or ';'"),
        (columns_of(name="", a=1.0, b=1.0), "Ada;1,5;2,5", "decimal point"),
        (columns_of(name="", price=1.0), "sep=;\nAda;1,5", "row 2, column 2 ('price'): '1,5' is not a number"),
        (MATRIX, "1,5;2,5", "decimal point"),
        *[
            (model, pd.DataFrame(rows).to_csv(index=False, sep=separator), "pandas saves; say header=present")
            for model in (MATRIX, taking("FP32", -1, -1), taking("BYTES", -1, -1))
            for rows in ([[1.5, 2.5]], [[5, 6, 7], [8, 9, 4]], [[5], [6]])
            for separator in ",;"
        ],
        (columns_of(a=1, b=1), "0,1\n5,6", "pandas"),
        (MATRIX, ",0,1\n7,1.5,2.5", "pandas"),
        (MATRIX, ",2019,2020\n0,5,6\n1,8,9", "a header beside pandas' index"),
        (TEXTS, "0\nA fine film.", "pandas"),
        (TEXTS, "late again, sadly\n", "put quotes around a text that holds ','"),
        (TEXTS, "late again, sadly\nfine, thanks", "put quotes"),
        (TEXTS, "Fine.\nlate again, sadly", "row 2 has 2 cells"),
        (TEXTS, "id;review\n1;Fine.", "has 2 cells"),
        (TEXTS, "id,x\n1,Fine.", "column 'id' is unknown"),
        *[
            (TEXTS, f"{header}\n{rows}", "may be a header or data")
            for header in (
                "review",
                "Review Text",
                '"kommentar"',
                "Product name",
                "tweet_body",
                "Ticket subject",
                "_text",
                "Body:",
                "# text",
            )
            for rows in ("A fine film.\nDull!", "red shoes\nblue hat")
        ],
        (MATRIX, "review\nA fine film.", "may be a header or data"),
        (taking("BYTES", -1, 2), "left,right\nWhy?,Because.", "may be a header or data"),
        (columns_of(question="q", context="c"), "q,c\nWhy?,Because.", "may be a header or data"),
        (columns_of(a=1, b=1), "p,q\n1,2", "lacks column 'a'"),
        (columns_of(a=1), "p\n1", "lacks column 'a'"),
        (taking("FP32", -1, 2), "id,a,b\n1,2,3", "the header has the columns ['id', 'a', 'b'], and the model takes 2"),
        (taking("FP32", -1, -1), "a,b\n1,2,3", "row 2 has 3 cells"),
        (taking("FP32", -1, -1), "age,2019\n1,2", "if it is a header, say header=present"),
        (taking("FP32", -1), "12kg\n1", "'12kg' is not a number"),
        (taking("FP32", -1, 2), "1,2\n,\n", "row 2 has only empty cells"),
        (TEXTS, '"Great" he said', "check its quotes"),
        (taking("FP32", -1, 3), "1;2;abc\n4;5;6", "row 1, column 3: 'abc'"),
        (MATRIX, "1.0e+00 -2.0e+00\n3.0e+00 4.0e+00", "between commas"),
        (MATRIX, "1,1e999", "row 1, column 2: '1e999' overflows"),
    ],
)
def test_what_is_ambiguous_is_refused(model, text, words):
    assert words in error(model.send(text, CSV), 400)


def test_a_dataframe_result_is_its_columns():
    model = LocalModel(predicting(lambda inputs, _: pd.DataFrame(inputs), Schema.from_samples(TABLE, TABLE)))
    assert model.send("1,2.5,-1e-05", CSV).body == b"age,height,city\n1,2.5,-1e-05\n"


cells = st.tuples(st.integers(-99, 99), st.none() | st.integers(-99, 99), st.text('ab ,;|\t"\n', min_size=1))


@given(st.lists(cells, min_size=1, max_size=4), st.sampled_from(",;\t|"), st.permutations([*TABLE]), st.booleans())
def test_what_pandas_saves_is_read_back(rows, separator, order, with_index):
    table = pd.DataFrame([(age, height, f"x{city}") for age, height, city in rows], columns=TABLE.columns)
    read = COLUMNS.send(table[order].to_csv(sep=separator, index=with_index), AS_JSON).json()
    assert list(zip(read["age"], read["height"], read["city"])) == [(a, b, f"x{c}") for a, b, c in rows]


@pytest.mark.parametrize("width", [1, 3, 40])
@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(("named", "index"), [(False, True), (True, True), (True, False)])
def test_a_matrix_that_pandas_saved_is_read_back(width, separator, named, index):
    matrix = np.arange(2 * width).reshape(2, width)
    text = pd.DataFrame(matrix, columns=[f"c{n}" for n in range(width)] if named else None).to_csv(
        sep=separator, index=index
    )
    for model in (MATRIX, taking("FP32", -1, width), taking("INT64", -1, -1)):
        assert model.send(text, AS_JSON).json() == matrix.tolist()


@pytest.mark.parametrize(
    ("model", "text", "absent", "present"),
    [
        (MATRIX, "0,1\n5,6", [[0, 1], [5, 6]], [[5, 6]]),
        (MATRIX, "2019,2020\n5,6", [[2019, 2020], [5, 6]], [[5, 6]]),
        (TEXTS, "review\nFine.", ["review", "Fine."], ["Fine."]),
        (TEXTS, "x\nFine.", ["x", "Fine."], ["Fine."]),
        (columns_of(a="", b=""), "b,a\nB,A", {"a": ["b", "B"], "b": ["a", "A"]}, {"a": ["A"], "b": ["B"]}),
        (columns_of(a=1, b=1), "0,1\n5,6", {"a": [0, 5], "b": [1, 6]}, {"a": [5], "b": [6]}),
    ],
)
def test_the_header_parameter_settles_the_first_row(model, text, absent, present):
    def sent(header):
        return model.send(text, {**AS_JSON, "Content-Type": f"text/csv; charset=utf-8; header={header}"})

    assert (sent("absent").json(), sent('"Present"').json()) == (absent, present)
    assert "'yes' means nothing" in error(sent("yes"), 400)


def test_a_reply_has_no_header_if_asked_or_in_a_batch_transform(monkeypatch):
    def lines(accept):
        return len(COLUMNS.send("1,2,x", {**CSV, "Accept": accept}).body.splitlines())

    assert (lines("text/csv"), lines("text/csv; header=absent")) == (2, 1)
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")
    assert (lines("text/csv"), lines("text/csv; header=present")) == (1, 2)


def test_a_long_cell_leaves_the_csv_modules_limit_alone():
    text = "Long,\n" * 50_000
    assert TEXTS.send(f'"{text}"\nShort.', AS_JSON).json() == [text, "Short."]
    assert csv.field_size_limit() < len(text)


@given(
    st.lists(st.lists(st.text('aé ,"\r\n', max_size=5).map("x{}".format), min_size=2, max_size=2), min_size=1),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([1, 7, 1 << 16]),
)
def test_what_the_csv_module_writes_is_read_back_in_blocks_of_any_size(rows, quoting, block):
    file = io.StringIO()
    csv.writer(file, quoting=quoting).writerows([["a", "b"], *rows])
    with mock.patch.object(csv_format, "_BLOCK_CHARACTERS", block):
        read = columns_of(a="", b="").send(file.getvalue(), AS_JSON).json()
    assert list(map(list, zip(read["a"], read["b"]))) == rows
