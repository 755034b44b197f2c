"""The CPU cores available to this process."""


def count_usable_cores() -> int:
    """Return the number of cores that the CPU affinity and the cgroup's quota allow."""
    import joblib  # slow to import

    return int(joblib.cpu_count())
