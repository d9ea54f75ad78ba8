"""Files at a site: the queue's folder, cached inputs, outputs, credentials, and the user's own."""
