"""The way into the queue: who is asking, what their jobs must pass, and the transaction that queues them."""
