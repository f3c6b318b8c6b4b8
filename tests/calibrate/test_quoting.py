"""A TSV file gives its texts, whether or not its writer quotes cells."""

import csv

import pytest
from reading import read

from bitwright.errors import BitwrightError

ONE_LINE = [
    ['"Hello," she said.', "Plain text."],
    ["Plain text.", '"Never closed', "More text."],
    ['"A whole quotation."', "Plain text."],
    ['"Well, a whole quotation."', "Plain, with a comma."],
    ['"Whole."', 'He said "no".', '"Yes" or "no"'],
]


@pytest.mark.parametrize("texts", ONE_LINE)
@pytest.mark.parametrize(("header", "row"), [("text", "{}"), ("id\ttext", "7\t{}"), ("text\tlabel", "{}\tgood")])
def test_quotation_marks_of_an_unquoted_file_are_text(tmp_path, texts, header, row):
    (tmp_path / "a.tsv").write_text("\n".join([header, *map(row.format, texts)]))
    assert read(tmp_path / "a.tsv") == ("\n\n".join(texts), [])


@pytest.mark.parametrize("texts", [*ONE_LINE, ["Two\nlines", "a\ttab", "Plain text."], ["No", "quotes, at all"]])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("columns", [1, 2])
def test_a_quoted_file_is_unquoted(tmp_path, texts, quoting, columns):
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        rows = [["text", "id"], *([text, 7] for text in texts)]
        csv.writer(file, delimiter="\t", quoting=quoting).writerows(row[:columns] for row in rows)
    assert read(tmp_path / "a.tsv") == ("\n\n".join(texts), [])


def test_excel_quotes_a_cell_for_its_comma(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Well, yes."\n2\tNo.\n')
    assert read(tmp_path / "a.tsv") == ("Well, yes.\n\nNo.", [])


def test_a_quoted_file_that_is_cut_short_is_refused(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Two\nlines"\n2\t"A ""word"""\n3\t"Cut sh')
    with pytest.raises(BitwrightError, match="is not CSV"):
        read(tmp_path / "a.tsv")
