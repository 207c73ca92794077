"""Weights that are stored as codes and scales. Nothing here is public."""
