"""Where and when each idle job is placed: the broker, fair share, black-hole detection and periodic policy."""
