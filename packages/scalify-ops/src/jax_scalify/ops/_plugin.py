"""What this package adds to Scalify, found through its entry point."""
