import time
from concurrent.futures import ThreadPoolExecutor

from owlbench_server.scheduling.semaphore import WeightedSemaphore


def test_capacity_is_exceeded_only_by_a_single_oversized_weight():
    semaphore, acquired, snapshots = WeightedSemaphore(10), [], []

    def acquire_and_record(weight):
        with semaphore.hold_weight(weight):
            acquired.append(weight)
            time.sleep(0.002)
            snapshots.append(list(acquired))
            acquired.remove(weight)

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(acquire_and_record, [4, 25, 3, 6, 4, 1] * 10))
    assert len(snapshots) == 60
    assert all(sum(weights) <= 10 or weights == [25] for weights in snapshots)
