"""Edits a program as a person would, from nothing but the text of a remedy's lines."""

import ast
import re
import shlex
import textwrap
from unittest import mock

import pytest

from plans import plan
from torchkeel.plan.remedies.finder import Finder

_PLACE = r"program\.py:(\d+)"


def plan_changes(folder, source, groups, *options, **settings):
    """`--remedies`, but it plans just `groups`, such as ["attention+autocast", "tiling"].

    Each code stands for its strongest change. The result has all codes on offer as `.offered`.
    """
    offers = {}

    def try_all(finder):
        offers.update({each.code.value: each for each in finder._offers})
        for group in groups:
            finder._try(tuple(offers[code] for code in group.split("+")))

    with mock.patch.multiple(Finder, _combine=try_all, _add_alternatives=mock.DEFAULT):
        result = plan(folder, source, "--remedies", *options, **settings)
    assert len(result.json["remedies"]) == len(groups), result.stderr
    result.offered = set(offers) - {"expandable_segments"}
    return result


def check_promises(folder, result, *options, program=("program.py",), **settings):
    """Makes each remedy of `result` by hand, and returns the needs by the changes' codes."""
    source, needs = (folder / "program.py").read_text(), {}
    for remedy in result.json["remedies"]:
        assert remedy["verdict"] != "failed", remedy
        edited = _Edited(source, remedy["how"])
        words = (*program, *edited.arguments)
        all_options = ("--keep-going", *options, *edited.options)
        made = plan(folder, edited.text(), *all_options, program=words, **settings)
        need = made.json["devices"][0]["needed_bytes"]
        assert not made.json["ended"]["exit_status"], (edited.text(), made.stderr)
        assert made.json["verdict"] == remedy["verdict"], (remedy, made.stderr)
        assert need == pytest.approx(remedy["needed_bytes"], rel=0.03), remedy
        assert need < 0.97 * result.json["devices"][0]["needed_bytes"], remedy
        needs["+".join(remedy["changes"])] = need
    (folder / "program.py").write_text(source)
    return needs


class _Edited:
    """A line keeps its number, though it may come to hold several."""

    def __init__(self, source, how):
        self.lines, self.arguments, self.options = ["", *source.splitlines()], [], []
        steps = {
            r"Add to the command: (.*)": lambda words: self.arguments.extend(shlex.split(words)),
            r"Set in the environment: PYTORCH_CUDA_ALLOC_CONF=(.*)": self._option("--conf"),
            r"Start it on \d+ cards with: torchrun --nproc-per-node (\d+)": self._option(
                "--world-size"
            ),
            r"In program\.py, add at the top: (.*)": lambda line: self._add("After", 0, line),
            rf"At {_PLACE}, pass to ([\w.]+): (.*)": self._pass,
            rf"At {_PLACE}, put before (.*): (.*)": lambda n, old, new: self._replace(
                n, old, new + old
            ),
            rf"At {_PLACE}, remove: (.*)": lambda n, old: self._replace(n, old, ""),
            rf"At {_PLACE}, replace ([\w.]+)(?: and its (\w+))? with: (.*)": self._substitute,
            rf"(After|Before) {_PLACE}, add: (.*)": self._add,
            rf"Indent {_PLACE}(?:-(\d+))? under: (.*)": self._indent,
            rf"At {_PLACE}, step and zero the gradients only once in (\d+) .*": self._accumulate,
        }
        for line in sorted(how, key=lambda line: ", add" in line):
            [(step, found)] = [(f, m) for p, f in steps.items() if (m := re.fullmatch(p, line))]
            step(*found.groups())

    def text(self):
        return "\n".join(self.lines) + "\n"

    def _option(self, name):
        return lambda value: self.options.extend((name, value))

    def _margin(self, number):
        return re.match(" *", self.lines[int(number)])[0]

    def _replace(self, number, old, new):
        assert self.lines[int(number)].count(old) == 1, (old, self.lines[int(number)])
        self.lines[int(number)] = self.lines[int(number)].replace(old, new)

    def _add(self, where, number, line):
        pair = [self.lines[int(number)], self._margin(number) + line]
        self.lines[int(number)] = "\n".join(pair if where == "After" else reversed(pair))

    def _indent(self, first, last, line):
        margin = self._margin(first)
        for number in range(int(first), int(last or first) + 1):
            self.lines[number] = textwrap.indent(self.lines[number], "    ")
        self.lines[int(first)] = f"{margin}{line}\n{self.lines[int(first)]}"

    def _pass(self, number, callee, values, without=None):
        line = self.lines[int(number)].strip()
        calls = (node for node in ast.walk(ast.parse(line)) if isinstance(node, ast.Call))
        [call] = [node for node in calls if ast.unparse(node.func).endswith(callee)]
        old, new = ast.get_source_segment(line, call), ast.parse(f"f({values})").body[0].value
        dropped = {without or "", *(each.arg for each in new.keywords)}
        call.keywords = [each for each in call.keywords if each.arg not in dropped] + new.keywords
        self._replace(number, old, ast.unparse(call))

    def _substitute(self, number, old, without, new):
        self._pass(number, old, "", without)
        self._replace(number, old, new)

    def _accumulate(self, number, batches):
        for each, line in enumerate(self.lines):
            if each == int(number) or "zero_grad()" in line:
                condition = f"if (index + 1) % {batches} == 0: "
                self.lines[each] = self._margin(each) + condition + line.strip()
            elif "loss.backward()" in line:
                self._replace(each, "loss", f"(loss / {batches})")
