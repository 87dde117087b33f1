"""Five philosophers share four chairs, so one of them can always eat."""

import threading

SEATS = 5


def test_dining_philosophers():
    forks = [threading.Lock() for _ in range(SEATS)]
    chairs = threading.Semaphore(SEATS - 1)
    meals = [0] * SEATS

    def dine(seat):
        left, right = forks[seat], forks[(seat + 1) % SEATS]
        with chairs, left, right:
            meals[seat] += 1

    philosophers = [threading.Thread(target=dine, args=(n,)) for n in range(SEATS)]
    for philosopher in philosophers:
        philosopher.start()
    for philosopher in philosophers:
        philosopher.join()
    assert meals == [1] * SEATS
