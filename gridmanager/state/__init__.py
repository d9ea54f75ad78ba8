"""Keeps the state folder safe: notices damage and copies, and backs up, recovers and moves the queue."""
