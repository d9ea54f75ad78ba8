"""Where and when each idle job is placed: matchmaking, fair share, black holes and periodic policy."""
