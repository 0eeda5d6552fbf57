"""`python -m scripts.mutation`: prints each mutant's fate, then the score."""

import argparse
import ast
import multiprocessing
import os
import pickle
import shutil
import tempfile
from collections import Counter
from concurrent.futures import Executor, ProcessPoolExecutor
from itertools import accumulate
from pathlib import Path

import msgspec

from scripts.mutation import sandbox
from scripts.mutation.sample import Mutant, sample
from scripts.mutation.sandbox import Test

ROOT = Path(__file__).parents[2]
SURVIVORS = Path(__file__).with_name("survivors.toml")
_FOLDERS = ("kvconform", "conformance", "fixtures", "optimized", "reference")
_CASES_PER_CHILD = 50


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.mutation", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=int, default=500, help="mutants in the sample (default: 500)")
    parser.add_argument("--seconds", type=float, default=100, help="of cases for each mutant, at most (default: 100)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--survey", type=Path, metavar="FILE", help="keeps which lines each case runs, for later runs")
    parser.add_argument("--resume", type=Path, metavar="FILE", help="an earlier output, whose kills are taken over")
    options = parser.parse_args()
    labels = msgspec.toml.decode(SURVIVORS.read_bytes(), type=dict[str, dict[str, str]])
    label_of = {mutant: label for label, reasons in labels.items() for mutant in reasons}
    earlier = [line.split("\t") for line in options.resume.read_text().splitlines()] if options.resume else []
    killed_before = {fields[2]: fields[4] for fields in earlier if fields[0] == "killed"}
    os.environ["OMP_NUM_THREADS"] = "1"

    with tempfile.TemporaryDirectory(prefix="kvconform-") as folder:
        snapshot = Path(folder, "snapshot")
        for name in _FOLDERS:
            shutil.copytree(ROOT / name, snapshot / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        with ProcessPoolExecutor(
            options.jobs, multiprocessing.get_context("spawn"), sandbox.start, (snapshot,)
        ) as pool:
            tests = _survey(pool, options.survey)
            mutants = sample(snapshot, options.seed, options.size)
            jobs = {}
            for mutant in (each for each in mutants if each.id not in killed_before):
                seconds = options.seconds / (10 if mutant.id in label_of else 1)
                chosen = _tests_of(mutant, snapshot, tests, seconds)
                jobs[mutant] = pool.submit(sandbox.killer, mutant.file, mutant.source, chosen)
            fates: Counter[str] = Counter()
            for mutant in mutants:
                killer = killed_before.get(mutant.id) or jobs[mutant].result()
                fates[fate := "killed" if killer else label_of.get(mutant.id, "survived")] += 1
                print(fate, mutant.line, mutant.id, f"was: {mutant.before}", killer or "", sep="\t", flush=True)
    counted = len(mutants) - fates["equivalent"]
    print(f"{len(mutants)} mutants: {', '.join(f'{count} {fate}' for fate, count in fates.most_common())}")
    print(f"killed {fates['killed']} of the {counted} that are not equivalent: {fates['killed'] / max(counted, 1):.1%}")


def _survey(pool: Executor, kept: Path | None) -> list[Test]:
    """An old survey can only make a mutant miss the case that kills it."""
    known: list[Test] = pickle.loads(kept.read_bytes()) if kept and kept.exists() else []
    wanted = dict.fromkeys(pool.submit(sandbox.pairs).result())
    tests = [test for test in known if test[:2] in wanted]
    done = {test[:2] for test in tests}
    pairs = [pair for pair in wanted if pair not in done]
    batches = [pairs[at : at + _CASES_PER_CHILD] for at in range(0, len(pairs), _CASES_PER_CHILD)]
    for batch in pool.map(sandbox.survey, batches):
        tests += batch
        if kept:
            kept.write_bytes(pickle.dumps(tests))
    return tests


def _tests_of(mutant: Mutant, root: Path, tests: list[Test], seconds: float) -> list[tuple[str, str, float]]:
    """Those that run its statement. Cheap ones go first, and so do those of a kind that has had few turns."""
    source = (root / mutant.file).read_text()
    lines = _lines_to_run(source, mutant.line)
    in_file = [test for test in tests if mutant.file in test.lines]
    if lines is None:
        chosen = in_file or [test for test in tests if test.lines]
    else:  # The survey does not see into the processes that a case starts.
        chosen = [test for test in in_file if lines & test.lines[mutant.file] or sandbox.STARTS_PROCESSES in test.lines]
    if not chosen:  # It may run while a backend loads.
        chosen = [test for test in tests if test.lines and "/story/" in test.case]
    turns: Counter[tuple[str, ...]] = Counter()
    ranked = []
    for test in sorted(chosen, key=lambda test: test.seconds):
        turns[kind := (test.backend, *test.case.split("/")[:2])] += 1
        ranked.append((test.seconds * turns[kind], test[:3]))
    ordered = [test for _, test in sorted(ranked)]
    spent = accumulate((test[2] for test in ordered), initial=0.0)
    return [test for test, before in zip(ordered, spent, strict=False) if before < seconds]


def _lines_to_run(source: str, line: int) -> set[str] | None:
    """The text of the innermost statement around this line. None if it is outside every function."""
    around = [
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    if not any(isinstance(node, ast.FunctionDef) for node in around):
        return None
    texts = {text.strip() for text in source.splitlines()[around[-1].lineno - 1 : around[-1].end_lineno]}
    return {text for text in texts if len(text) > 2}


if __name__ == "__main__":
    main()
