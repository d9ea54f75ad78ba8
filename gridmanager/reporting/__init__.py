"""What users are told of their queue: its overview, why a job waits, and the text of both."""
