"""Box operations, and the records and protocols that all packages share."""
