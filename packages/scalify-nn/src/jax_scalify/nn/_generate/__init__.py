"""The command `scalify generate`."""
