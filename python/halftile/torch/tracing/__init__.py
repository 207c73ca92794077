"""Records one call of a module as a graph that serves other sizes too."""
