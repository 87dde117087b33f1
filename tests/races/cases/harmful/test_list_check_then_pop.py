"""Two couriers each take up to two of three parcels with `if parcels: pop()`."""

import threading


def load_van(parcels, van):
    for _ in range(2):
        if parcels:  # race
            van.append(parcels.pop())  # race


def test_list_check_then_pop():
    parcels = ["books", "lamp", "shoes"]
    red, blue = [], []
    couriers = [threading.Thread(target=load_van, args=(parcels, van)) for van in (red, blue)]
    for courier in couriers:
        courier.start()
    for courier in couriers:
        courier.join()
    assert sorted(red + blue) == ["books", "lamp", "shoes"]
