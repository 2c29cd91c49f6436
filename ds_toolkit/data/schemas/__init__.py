"""Recognising what a file's columns mean."""
