"""Publishes the jobs' events to a message broker."""
