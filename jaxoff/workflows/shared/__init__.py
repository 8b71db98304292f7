"""What several workflows use: options, long logs in blocks, padding, and showing results."""
