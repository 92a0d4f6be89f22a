"""The cost model: the tiles worth trying, and the time that each is predicted to take."""
