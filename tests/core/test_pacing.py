import threading

from dask_h5dist._io.pacing import PacedPool, step_aside


def test_a_task_starts_only_when_another_steps_aside():
    computing, waiting, second, log = threading.Event(), threading.Event(), threading.Event(), []

    def first():
        computing.set()
        waiting.wait(30)
        log.append("computed")
        step_aside()
        return second.wait(30)

    with PacedPool(1) as pool:
        future = pool.submit(first)
        computing.wait(30)
        pool.submit(lambda: log.append("second") or second.set())
        waiting.set()
        assert future.result()
    assert log == ["computed", "second"]
