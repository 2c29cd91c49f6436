"""One file as a stream of records. Values stay as they were written: "NA" and "007" are text."""
