"""Reads table files, infers their column types, and writes corrected copies."""
