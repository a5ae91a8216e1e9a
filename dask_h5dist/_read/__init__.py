"""The one reader: from a selection of a source to an array."""
