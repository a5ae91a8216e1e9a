"""From the paths that a user names to the sources that the reader reads."""
