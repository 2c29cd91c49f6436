"""Reads one data file as a stream of rows. Values are not converted, so "NA" and "007" stay text."""
