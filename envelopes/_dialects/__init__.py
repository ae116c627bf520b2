"""What each protocol makes of a message, and how it words the reply."""
