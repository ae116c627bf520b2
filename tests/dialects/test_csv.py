import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.wire import CSV, Echo, error, predicting

from envelopes import Schema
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
        ("0,1,2\n3,4,5", [[0, 1, 2], [3, 4, 5]]),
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


@pytest.mark.parametrize("text", ["a,b\n1,2\n", "a;b\n1;2", "a\tb\n1\t2", "Title\n1;2\n3;4"])
def test_a_header_without_columns_in_the_schema_is_refused(text):
    assert "no title or header" in error(MATRIX.send(text, CSV), 400)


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
            (model, pd.DataFrame(rows).to_csv(index=index, sep=separator), "pandas")
            for model in (MATRIX, taking("FP32", -1, -1))
            for rows, index in [([[1.5, 2.5]], True), ([[1.5, 2.5]], False), ([[1, 2]], True), ([[1.0], [2.0]], True)]
            for separator in ",;"
        ],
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
