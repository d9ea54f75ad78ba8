"""A site's backlog: attempts that wait in its folder, and that our own jobs hand to the scheduler."""
