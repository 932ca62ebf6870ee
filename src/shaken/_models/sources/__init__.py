"""One file for each kind of MODEL string. Each gives a `Loaded`."""
