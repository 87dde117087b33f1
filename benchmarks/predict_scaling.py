"""How the time to analyse a trace grows with its length: `python benchmarks/predict_scaling.py`.

Four real threads work under two locks and pass jobs through a queue. Each trace hides two races: one
between its very first and very last events, and one at its end that only z3 can find. Both must be
found, with nothing left unchecked.
"""

import ast
import time

from racecheck.detect.detector import detector
from racecheck.instrument.compiling import compile_tree, link
from racecheck.solve.predict import log
from racecheck.solve.predict.analysis import analyse

SIZES = (10_000, 100_000)
REPEATS = 5
PROGRAM = """
import queue, threading, time, types

def main(rounds, with_swap):
    books, stock, late = threading.Lock(), threading.Lock(), threading.Lock()
    shop = types.SimpleNamespace(sold=0, level=0, opened=0, closed=0)
    prices, jobs = {}, queue.SimpleQueue()

    def open_up():
        shop.opened += 1
        with books:
            pass

    def work(number):
        for step in range(rounds):
            job = types.SimpleNamespace(price=step)
            job.price += number
            jobs.put(job)
            job = jobs.get()
            with books:
                shop.sold += 1
                prices[step % 50] = job.price
            with stock:
                if shop.level < 10:
                    shop.level = shop.level + 1
                else:
                    shop.level = 0
            if step % 10 == 0:
                time.sleep(0)

    def close_first():
        with late:
            shop.closed += with_swap

    def close_last():
        time.sleep(0.05)
        with late:
            if not with_swap:
                shop.closed += 1
        if with_swap:
            shop.closed += 1
        shop.opened += 1

    def together(*calls):
        threads = [threading.Thread(target=call, args=arguments) for call, *arguments in calls]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    opener = threading.Thread(target=open_up)
    opener.start()
    time.sleep(0.05)
    together(*[(work, number) for number in range(4)])
    together((close_first,), (close_last,))
    opener.join()
"""


def record(main, rounds, with_swap):
    log.begin()
    main(rounds, with_swap)
    entries = log.end()
    assert not detector.findings(), "the order of locks should have hidden every race"
    return entries


def seconds_for(entries, races):
    began = time.process_time()
    analysis = analyse(entries, seconds=600)
    seconds = time.process_time() - began
    assert (analysis.events, analysis.unchecked, len(analysis.predictions)) == (len(entries), [], races), (
        analysis.unchecked
    )
    return seconds


def main():
    world = {"__name__": "shop"}
    exec(link(*compile_tree(ast.parse(PROGRAM), "shop.py"), "shop.py"), world)
    detector.start()
    per_round = (len(record(world["main"], 200, False)) - len(record(world["main"], 100, False))) / 100
    for title, with_swap in (("clocks alone", False), ("clocks and z3", True)):
        traces = [record(world["main"], round(size / per_round), with_swap) for size in SIZES]
        times = [[seconds_for(each, 1 + with_swap) for each in traces] for _ in range(REPEATS)]
        short, long = map(min, zip(*times, strict=True))
        print(
            f"{title}: {len(traces[0]):,} events in {short:.2f} s, {len(traces[1]):,} in {long:.2f} s:"
            f" {long / short:.1f} times as long (CPU time, best of {REPEATS})"
        )


if __name__ == "__main__":
    main()
