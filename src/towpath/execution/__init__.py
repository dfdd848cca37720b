"""Running a machine: the two drivers, one attempt, and where its events go."""
