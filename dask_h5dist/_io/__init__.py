"""The storage interface and its back ends. Nothing else in the package calls the file system."""
