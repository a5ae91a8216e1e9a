"""One HDF5 file: opening it, its layout, and writing a new one. It knows nothing of stores."""
