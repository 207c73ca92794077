"""What a frozen model holds: weights that cannot change, and programs that stand for its calls."""
