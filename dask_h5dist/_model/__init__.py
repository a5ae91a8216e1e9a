"""What a store consists of and how selections map onto it: data and arithmetic, with no I/O."""
