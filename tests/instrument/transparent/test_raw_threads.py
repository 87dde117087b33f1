"""An exception that ends a raw thread is reported as that of the program's own function."""

import _thread
import queue
import sys


def test_the_unraisable_hook_is_told_of_the_function(monkeypatch):
    reports = queue.SimpleQueue()
    monkeypatch.setattr(sys, "unraisablehook", reports.put)

    def fail():
        raise ValueError("on purpose")

    _thread.start_new_thread(fail, ())
    report = reports.get(timeout=10)
    assert report.exc_traceback.tb_frame.f_code is fail.__code__
    assert report.object is fail or (report.object is None and repr(fail) in report.err_msg)
