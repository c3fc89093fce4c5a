"""Where the filters cut a row's order, and whether a given token is inside."""
