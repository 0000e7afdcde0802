import subprocess
import sys
import threading
from functools import partial

import pytest

from drf_flower.threads import in_order, in_turns


def squares(n):
    return list(in_order((partial(pow, at, 2) for at in range(n)), 2))


def test_tasks_run_side_by_side_and_results_keep_their_order():
    both = threading.Barrier(2, timeout=30)
    assert sorted(in_order([both.wait] * 2, 2)) == [0, 1]
    assert squares(50) == [at**2 for at in range(50)]


def test_a_free_thread_takes_the_items_of_a_slow_one(monkeypatch):
    monkeypatch.setattr("drf_flower.threads._usable_cores", lambda: 2)
    last_is_done = threading.Event()

    def square(item):
        if item == 0:
            assert last_is_done.wait(30)
        elif item == 9:
            last_is_done.set()
        return item**2

    assert in_turns(lambda: square, 10, 2, 1e9) == [item**2 for item in range(10)]


def test_tasks_may_use_threads_themselves():
    nested = in_order((partial(squares, n) for n in range(9)), 2)
    assert list(nested) == [[at**2 for at in range(n)] for n in range(9)]


def test_a_task_s_error_reaches_the_caller_and_spoils_nothing():
    with pytest.raises(ZeroDivisionError):
        list(in_order((partial(divmod, 1, at) for at in range(-9, 9)), 2))
    assert squares(3) == [0, 1, 4]


def test_threads_work_after_a_fork_and_after_the_main_thread_ends():
    script = """
import os, signal, threading
from drf_flower.threads import in_order
def work():
    os.write(1, b"%d " % sum(in_order([lambda: 1] * 9, 2)))
work()
child = os.fork()
signal.alarm(30)
work()
if child:
    os.wait()
    threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"9"] * 4
