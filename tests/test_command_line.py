import pytest
from click.testing import CliRunner

from envelopes._cli.main import main


@pytest.mark.parametrize(
    ("arguments", "words"),
    [("pack x --batch-size 0", "--batch-size"), ("serve --port 1", "--port"), ("infer", "MODEL"), ("srve", "srve")],
)
def test_a_usage_mistake_is_one_line(arguments, words):
    result = CliRunner().invoke(main, arguments)
    (line,) = result.output.splitlines()
    assert (result.exit_code, words in line, "--help" in line) == (2, True, True)
