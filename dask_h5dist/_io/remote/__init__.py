"""The back ends that reach their files over a network."""
