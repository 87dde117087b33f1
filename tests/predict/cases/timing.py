import threading
import time


def in_turn(*functions, pause=0.04):
    """Start all at once. A pause, which orders nothing, makes each finish before the next begins."""

    def late(function, turn):
        time.sleep(pause * turn)
        function()

    threads = [threading.Thread(target=late, args=(each, turn)) for turn, each in enumerate(functions)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
