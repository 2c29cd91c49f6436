"""Reads one file as a stream of records. Values are not converted, so "NA" and "007" stay text."""
