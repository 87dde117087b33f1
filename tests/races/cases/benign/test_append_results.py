"""Workers append to one list that is read only after they are joined."""

import threading


def test_append_results():
    lengths = []

    def measure(word):
        lengths.append(len(word))  # race

    workers = [threading.Thread(target=measure, args=(word,)) for word in ("fig", "plum", "mango")]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert sorted(lengths) == [3, 4, 5]
