"""Edits an Excel workbook's XML, since a library that rewrites it loses what it does not model."""
