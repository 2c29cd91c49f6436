"""A table's cells as a plain module's columns."""

import pytest

from ds_toolkit.data.sources.readers import listed_source
from ds_toolkit.data.tensors import columns_of_records
from ds_toolkit.errors import UserError


def test_a_comma_that_could_mark_thousands_is_refused():
    def prices(*cells):
        return columns_of_records(listed_source("rows", [{"price": cell} for cell in cells]))["price"].tolist()

    assert prices("1,200", "0,5") == [1.2, 0.5]
    with pytest.raises(UserError, match="'price' of rows has 1,200"):
        prices("950", " 1,200", "250,000")
