"""Runs one stage of the tests. Other arguments, such as a file to run alone, go to pytest."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

import pytest

from simulated_gpu import gpu_only
from support.stages import STAGES, gpus_of, select, shard

PYTEST = [sys.executable, "-m", "pytest"]


def suite_parser():
    parser = argparse.ArgumentParser("python test/run_suite.py", description=__doc__, allow_abbrev=False)
    parser.add_argument("--stage", choices=STAGES, help="required, but for --list")
    parser.add_argument("--list", action="store_true", help="show each stage's files, and how many tests they hold")
    parser.add_argument("--shard", type=shard, default=(1, 1), metavar="I/N", help="the Ith of N parts, from 1")
    parser.add_argument("--jobs", type=int, metavar="N", help="processes that share the files out as they go")
    parser.add_argument("--junit", type=lambda text: Path(text).resolve(), metavar="FILE", help="write a report")
    return parser


def main():
    parser = suite_parser()
    options, arguments = parser.parse_known_args()
    os.chdir(Path(__file__).parent.parent)
    if options.list:
        return list_files([options.stage] if options.stage else STAGES, options.shard, arguments)
    if options.stage is None:
        parser.error("give --stage or --list")
    if options.jobs is not None and (options.jobs < 1 or (options.jobs > 1 and gpus_of(options.stage) > 1)):
        parser.error("--jobs must be at least 1, and only 1 on several GPUs, which a test takes for itself")
    measures = options.stage == "sim-gpu" and not arguments and options.shard == (1, 1)
    with tempfile.TemporaryDirectory() as folder:
        if measures:
            os.environ[gpu_only.LOG] = f"{folder}/reached.log"
        commands = commands_for(options, arguments, folder)
        reports = [Path(folder, f"{number}.xml") for number in range(len(commands))]
        statuses = run_side_by_side([[*c, f"--junitxml={r}"] for c, r in zip(commands, reports, strict=True)])
        report = ElementTree.Element("testsuites", name=options.stage)
        report.extend(suite for file in reports if file.exists() for suite in ElementTree.parse(file).getroot())
        shortfall = measures and gpu_only.verdict(Path(os.environ[gpu_only.LOG]))
    if options.junit:
        options.junit.parent.mkdir(parents=True, exist_ok=True)
        ElementTree.ElementTree(report).write(options.junit, "utf-8", xml_declaration=True)
    return verdict(options.stage, statuses, report) or shortfall or 0


def commands_for(options, arguments, folder):
    command = [*PYTEST, f"--stage={options.stage}", "--shard={}/{}".format(*options.shard), *arguments]
    is_whole = not (arguments or gpus_of(options.stage)) and (options.stage == "sim-gpu" or options.shard == (1, 1))
    if (jobs := options.jobs or (2 if is_whole else 1)) == 1:
        return [command]
    shared = [*command, "-p", "support.jobs", f"--claims={folder}"]
    return [[*shared, f"--job={number + 1}/{jobs}"] for number in range(jobs)]


def run_side_by_side(commands):
    """The first reports as it goes, and the others afterwards. Ctrl-C reaches them all, and they clean up."""
    with ExitStack() as stack:
        logs = [None, *(stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in commands[1:])]
        processes = [subprocess.Popen(c, stdout=log, stderr=log) for c, log in zip(commands, logs, strict=True)]
        statuses = list(map(status_of, processes))
        for log in logs[1:]:
            log.seek(0)
            print(log.read())
    return statuses


def status_of(process):
    try:
        return process.wait()
    except KeyboardInterrupt:
        return process.wait() or pytest.ExitCode.INTERRUPTED


def verdict(stage, statuses, report):
    outcomes = Counter(map(outcome_of, report.iter("testcase")))
    print(f"{stage}: " + ", ".join(f"{outcomes[name]} {name}" for name in ("passed", "failed", "skipped")))
    if failures := [status for status in statuses if status not in (0, pytest.ExitCode.NO_TESTS_COLLECTED)]:
        return failures[0]
    return 0 if outcomes["passed"] else f"The {stage} stage ran no test."


def outcome_of(case):
    tags = {child.tag for child in case}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


def list_files(stages, part, arguments):
    class Lister:
        @pytest.hookimpl(tryfirst=True)
        def pytest_collection_modifyitems(self, items):
            for stage in stages:
                files = Counter(item.nodeid.partition("::")[0] for item in select(items, stage, *part))
                lines.extend(f"{stage:12} {count:5} {file}" for file, count in sorted(files.items()))

        def pytest_collectreport(self, report):
            if report.failed:
                print(report.longreprtext, file=sys.stderr)

    lines = []
    status = pytest.main(["--collect-only", "-p", "no:terminal", *arguments], plugins=[Lister()])
    print(*lines, sep="\n")
    return 0 if status == pytest.ExitCode.NO_TESTS_COLLECTED and lines else status


if __name__ == "__main__":
    sys.exit(main())
