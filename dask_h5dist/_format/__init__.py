"""Old names under which the pickles of version 0.1.0 look for our classes."""
