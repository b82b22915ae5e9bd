"""Times Husk on a GPU beside its fastest peers, and tunes its schedules."""
