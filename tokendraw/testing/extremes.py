"""(seed, token) pairs, found by search, whose hashes at step 0 are at or near their extremes."""

# These tokens lead their groups, so their noise is the floor alone.
LOWEST_FLOOR = (25_381_718, 1935)  # hash 0: E = 1.8e-12
LOW_FLOOR = (3_871_160, 26)  # E = 1.7e-7
HIGHEST_FLOOR = (46_185_520, 2429)  # hash 2**32 - 1: E = 0.357

# These add a value from their own hash to the floor.
LOWEST_HASH = (476_845, 1748)
LOW_HASH_ON_LOW_FLOOR = (7_507_744, 28)  # E = 8.1e-6, of which 3.4e-6 is the floor
HIGHEST_HASH = (255_772, 2893)  # E = 22.89
