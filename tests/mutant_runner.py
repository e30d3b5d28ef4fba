"""A pytest plugin that tests every mutant that mutmut has generated in the current directory.

mutmut's own runner starts pytest for each mutant, which takes hours. This collects the tests once, and then forks.
"""

import json
import multiprocessing
import os
import resource
import signal
from collections import defaultdict
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

from _pytest.runner import runtestprotocol
from mutmut.mutation.trampoline import set_mutant_under_test

RESULTS_FILE = "results.jsonl"
# A function's fastest tests run, up to this total. A mutant that only a slower one would detect counts as a survivor.
MAX_TEST_SECONDS = 8
MAX_MEMORY_BYTES = 4 * 2**30

_items = {}
_statistics = {}


def pytest_addoption(parser):
    parser.addoption("--mutants", action="append", help="A pattern of mutant names.")


def pytest_runtestloop(session):
    _items.update({item.nodeid: item for item in session.items})
    _statistics.update(json.loads(Path("mutmut-stats.json").read_text()))
    groups = list_mutants_by_function(session.config.getoption("mutants") or ["*"])
    with multiprocessing.get_context("fork").Pool() as pool, Path(RESULTS_FILE).open("w") as output:
        for results in pool.imap_unordered(find_killers, groups.items()):
            output.writelines(f"{json.dumps(result)}\n" for result in results)
            output.flush()
    return True


def list_mutants_by_function(patterns):
    groups = defaultdict(list)
    for path in sorted(Path("src").rglob("*.meta")):
        for name in json.loads(path.read_text())["exit_code_by_key"]:
            if any(fnmatch(name, pattern) for pattern in patterns):
                groups[name.partition("__mutmut_")[0]].append(name)
    return groups


def find_killers(group):
    """Return each mutant of one function with the test that detects it, or None."""
    function_name, mutant_names = group
    test_ids, results = select_tests(function_name), []
    for mutant_name in mutant_names:
        killer = find_first_failure(mutant_name, test_ids)
        # The order of the tests must not be the cause.
        is_confirmed = killer and (killer == test_ids[0] or find_first_failure(mutant_name, [killer]))
        if is_confirmed and passes_without_mutant(killer):
            test_ids.insert(0, test_ids.pop(test_ids.index(killer)))  # It is likely to detect the next one too.
        else:
            killer = None
        results.append((mutant_name, killer))
    return results


def select_tests(function_name):
    durations = _statistics["duration_by_test"]
    covering_ids = _items.keys() & _statistics["tests_by_mangled_function_name"].get(function_name, ())
    test_ids, total_seconds = [], 0
    for test_id in sorted(covering_ids, key=durations.get):
        if (total_seconds := total_seconds + durations[test_id]) > MAX_TEST_SECONDS:
            break
        test_ids.append(test_id)
    return test_ids


@cache
def passes_without_mutant(test_id):
    return find_first_failure("", [test_id]) is None


def find_first_failure(mutant_name, test_ids):
    """Run the tests in a child process. One that times out or crashes has failed."""
    index = multiprocessing.RawValue("i")
    if (process_id := os.fork()) == 0:
        try:
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
            set_mutant_under_test(mutant_name)
            while index.value < len(test_ids) and run_test(test_ids[index.value]):
                index.value += 1
        finally:
            os._exit(0)
    os.waitpid(process_id, 0)
    return test_ids[index.value] if index.value < len(test_ids) else None


def run_test(test_id):
    """The limit is on CPU time, so that a busy machine detects no more mutants. The alarm is for a deadlock."""
    signal.setitimer(signal.ITIMER_PROF, 2 + 3 * _statistics["duration_by_test"][test_id])
    signal.alarm(60)
    return not any(report.failed for report in runtestprotocol(_items[test_id], log=False))
