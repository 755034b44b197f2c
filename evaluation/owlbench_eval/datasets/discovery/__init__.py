"""Discovery of a data set's format, splits and files from a path. No annotations are read here."""
