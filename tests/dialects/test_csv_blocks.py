"""CSV is read a block at a time, and plain numbers by a faster way. Neither may show in the result."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support.wire import CSV, predicting

from envelopes import RequestError
from envelopes._protocols import csv_format
from envelopes._protocols.csv_reader import read_csv, sample_columns, table_signature
from envelopes._schema.signature import Signature
from envelopes._schema.spec import TensorSpec
from envelopes._tensors.settings import Settings
from envelopes.testing import LocalModel

NUMBERS = ["1", "-7", "0", "-0", "-0.0", "2.5", "1e3", "", " 3", "nan", "NA", "007", "300", "9007199254740993"]
ODD = ["1nan", "1e999", "1 2", "1,5", '"4"', '"5\n"', "-", " ", "9007199254740993.0", "9223372036854775807"]


def outcome(text, takes):
    try:
        return [(one.datatype, one.shape, one.tobytes()) for one in read_csv(text, takes, Settings()).values()]
    except RequestError:
        return "refused"


@given(
    st.lists(st.lists(st.sampled_from(NUMBERS * 4 + ODD), min_size=2, max_size=2), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from([None, "FP32", "FP64", "INT64", "UINT8"]),
    st.sampled_from([1, 8, 1 << 16]),
)
def test_blocks_and_the_fast_way_change_nothing(rows, separator, ending, datatype, block):
    assume(datatype or not any("-0" in row for row in rows))  # among integers it is one, and has no sign
    text = "".join(separator.join(row) + ending for row in [["1", "2.0"], *rows])
    takes = Signature((TensorSpec("x", datatype, (-1, 2)),) if datatype else ())
    with mock.patch.object(csv_format, "_json_numbers", return_value=None):
        reference = outcome(text, takes)
    with mock.patch.object(csv_format, "_BLOCK_CHARACTERS", block):
        assert outcome(text, takes) == reference


def test_a_late_row_keeps_its_number_and_a_late_float_makes_floats_of_all():
    start = "1,2\n\n" * 30_000
    with pytest.raises(RequestError, match="row 60001, column 2"):
        read_csv(start + "1,x", Signature(), Settings())
    (tensor,) = read_csv(start + "1,0.5", Signature(), Settings()).values()
    assert (tensor.datatype, tensor.shape, tensor.numpy()[-1, 1]) == ("FP32", (30_001, 2), 0.5)


def test_semicolons_and_an_empty_cell_cost_no_more_memory():
    model = LocalModel(predicting(lambda inputs, _: np.zeros(1)))
    clean = ("0.123456," * 49 + "1\n") * 2_000

    def peak(text):
        tracemalloc.start()
        try:
            assert model.send(text, CSV).status == 200
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert max(peak(clean.replace(",", ";")), peak(clean.replace("0.123456", "", 1))) < 2 * peak(clean)


@pytest.mark.parametrize(
    ("cells", "datatype"),
    [
        (["1", "-2"], "INT64"),
        (["1.5", "NA"], "FP64"),
        (["01234", "98101"], "BYTES"),
        (["+4712345678", "+4787654321"], "BYTES"),
        (["123456789", ""], "FP64"),
        (["7.0", "NA"], "FP64"),
        (["123456789.5", "1"], "FP64"),
        (["1000000000000000001.0", "1.0"], "INT64"),
        (["1000000000000000001", ""], "BYTES"),
        (["123456789012345678901234", "1"], "BYTES"),
        (["1e30", "1"], "FP64"),
        (["NA", "NO"], "BYTES"),
        (["1_000", "2"], "BYTES"),
        (["True", "false"], "BOOL"),
    ],
)
def test_a_sample_column_gets_a_datatype_that_keeps_it(cells, datatype):
    takes = table_signature(sample_columns("Report\n\nn;column\n" + "".join(f"1;{cell}\n" for cell in cells)))
    assert [(spec.name, spec.datatype) for spec in takes.specs] == [("n", "INT64"), ("column", datatype)]


def test_a_sample_with_decimal_commas_is_refused():
    with pytest.raises(RequestError, match="column 'price' holds '1,5'"):
        table_signature(sample_columns("name;price\nAda;1,5\n"))
