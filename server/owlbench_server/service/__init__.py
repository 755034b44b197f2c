"""The components that all protocols share: admission, transfer limits, the catalog and metrics."""
