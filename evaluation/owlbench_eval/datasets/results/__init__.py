"""Results files: parsed into a `ResultsTable`, whose plausible `Reading` gives `Results`."""
