"""What runs in the native engine's own processes: the fork server and the workers."""
