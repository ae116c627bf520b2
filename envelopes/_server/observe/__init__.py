"""What is told of each request once it has ended: metrics, a line in the access log, and spans."""
