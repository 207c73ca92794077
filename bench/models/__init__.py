"""Whole models beside their peers: `make bench ONLY=models`."""
