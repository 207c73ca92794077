"""Finds halftile's kernels in a traced graph, with a file for each pattern."""
