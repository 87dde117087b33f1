"""Runs SchedulerMachine on the default scheduler for many examples, and prints the CPU time of one.

It exits with 1 and a test to paste if an example fails. Runs with different seeds share no batch.
"""

import argparse
import gc
import time

from refsched.checking.machines import SchedulerMachine

BATCH = 500


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=20, help="the most rules in one example")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    SchedulerMachine.check(examples=1, steps=1, seed=0)
    gc.freeze()  # what instrumenting left behind would be walked by every full collection
    began = time.process_time()
    examples = rules = threads = batches = 0
    while examples < options.examples:
        wanted, seed = min(BATCH, options.examples - examples), options.seed * 1_000_000 + batches
        summary = SchedulerMachine.check(examples=wanted, steps=options.steps, seed=seed)
        examples, rules, threads = (
            examples + summary.examples,
            rules + summary.rules,
            threads + summary.threads,
        )
        batches += 1
        milliseconds = 1000 * (time.process_time() - began) / examples
        print(
            f"{examples:,} examples, {rules:,} rules, {threads:,} threads, {milliseconds:.0f} ms of CPU each",
            *str(summary).splitlines()[1:],
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
