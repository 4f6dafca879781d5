"""`ntx batch`: a file of requests, answered with as many as possible in each pass."""
