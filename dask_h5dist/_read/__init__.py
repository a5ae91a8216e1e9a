"""The reader: from a selection of a source to an array. Start at `reader.read_source`."""
