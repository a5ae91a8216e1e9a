"""Writing one dataset of one file: tasks code their blocks into `spills`, and one step `assembles` them."""
