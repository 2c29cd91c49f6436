"""A table's cells as a plain module's columns."""

import pytest

from ds_toolkit.data.readers import listed_source
from ds_toolkit.data.tensors import columns_of_records
from ds_toolkit.utils import notices


@pytest.mark.parametrize(
    ("cells", "numbers", "is_doubtful"),
    [(["950", " 1,200", "250,000"], [950, 1.2, 250], True), (["1,200", "0,5"], [1.2, 0.5], False)],
)
def test_a_comma_that_could_mark_thousands_gets_a_notice(cells, numbers, is_doubtful):
    with notices.held() as said:
        columns = columns_of_records(listed_source("rows", [{"price": cell} for cell in cells]))
    assert columns["price"].tolist() == numbers and ("'price' of rows has 1,200" in " ".join(said)) == is_doubtful
