"""`torchkeel plan`."""

import argparse
import contextlib
import os
import signal
from collections.abc import Iterator
from threading import Event
from typing import TYPE_CHECKING

from torchkeel.base.errors import UsageError
from torchkeel.base.files import STDOUT, write_json
from torchkeel.base.text import tell
from torchkeel.cli import options, search_options
from torchkeel.cli.exit_code import ExitCode
from torchkeel.plan.request import LOOK_AHEAD_SECONDS, Request
from torchkeel.plan.search.question import Question
from torchkeel.serving.workload import parse_workload

if TYPE_CHECKING:
    from torchkeel.plan.result import Plan

_EXIT_CODES = {
    "fits": ExitCode.OK,
    "failed": ExitCode.FAILED,
    "does_not_fit": ExitCode.DOES_NOT_FIT,
    "cannot_tell": ExitCode.CANNOT_TELL,
}
_OUTPUTS_OF_ONE_PLAN = ("record", "trace")
_OUTPUTS = (*_OUTPUTS_OF_ONE_PLAN, "html", "json")

parse = options.parse_with_program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s --device NAME [options] (script.py | notebook.ipynb | -m module | -- command) "
        "[arguments]"
    )
    parser.epilog = (
        "exit status: 0 fits, 1 the program failed, 2 usage, 3 doesn't fit, 4 can't tell"
    )
    parser.add_argument(
        "--device",
        metavar="NAME[,NAME...]",
        required=True,
        help="cards of `torchkeel devices`; or all (NVIDIA's), amd, intel, data-center, laptop...",
    )
    parser.add_argument(
        "--steps",
        metavar="N|all",
        type=options.typed(_parse_steps),
        default=argparse.SUPPRESS,
        help="run just this many optimizer steps, or all, in place of looking ahead",
    )
    parser.add_argument(
        "--look-ahead",
        metavar="SECONDS",
        type=options.typed(options.parse_count),
        help="how long to search each loop's data for its largest batch "
        f"(default: {LOOK_AHEAD_SECONDS:g})",
    )
    parser.add_argument(
        "--total-steps",
        metavar="N",
        type=options.typed(options.parse_count),
        help="the whole job's optimizer steps, for its time and cost, where the plan can't tell",
    )
    parser.add_argument(
        "--requests",
        metavar="PROMPT:OUTPUT@RATE|FILE",
        help="a server's load, in tokens and requests a second, or as a trace",
    )
    parser.add_argument(
        "--world-size",
        metavar="N",
        help="plan one rank of a job on N cards (default: what torchrun is told, or else one card)",
    )
    parser.add_argument(
        "--rank",
        metavar="R",
        type=options.typed(_parse_rank),
        default=0,
        help="the rank to plan (default: 0)",
    )
    parser.add_argument(
        "--cards",
        metavar="N",
        default="1",
        help="give one process N cards, as for device_map='auto' (default: 1)",
    )
    parser.add_argument(
        "--conf", metavar="SETTINGS", help="allocator settings, written as in PYTORCH_ALLOC_CONF"
    )
    parser.add_argument(
        "--remedies",
        action="store_true",
        help="if it doesn't fit, plan the changes that might make it fit, and say what to write",
    )
    parser.add_argument(
        "--keep-going",
        action="store_true",
        help="raise no out-of-memory error, and show the peak of the whole job",
    )
    parser.add_argument(
        "--allow-writes",
        metavar="PATH",
        action="append",
        default=[],
        help="keep the changes to this file or folder, except invented weights (may be repeated)",
    )
    parser.add_argument(
        "--verbose",
        action="store_true",
        help="show all holders, guesses and notes, and the program's whole tracebacks",
    )
    group = parser.add_argument_group(
        "search", "{NAME} stands for the value in the program's arguments, --world-size and --cards"
    )
    group.add_argument(
        "--largest",
        metavar="NAME[=LOW..HIGH]",
        type=options.typed(search_options.parse_largest),
        action="append",
        default=[],
        help="find the largest whole number that fits",
    )
    group.add_argument(
        "--vary",
        metavar="NAME=A,B,...",
        type=options.typed(search_options.parse_varied),
        action="append",
        default=[],
        help="plan each of these values (may be repeated)",
    )
    group.add_argument(
        "--price",
        metavar="CARD=PER_HOUR",
        type=options.typed(search_options.parse_price),
        action="append",
        default=[],
        help="what one card costs for an hour, in any currency (may be repeated)",
    )
    options.add_outputs(parser, *_OUTPUTS)


def execute(arguments: argparse.Namespace) -> ExitCode:
    question = _question(arguments)
    options.check_outputs(arguments, *arguments.program[:1])
    question.check()
    with _interrupted_by_signals() as interrupt:
        is_single = question.is_single_plan
        return (_plan if is_single else _search)(question, arguments, interrupt)


def _question(arguments: argparse.Namespace) -> Question:
    profiles = search_options.parse_devices(arguments.device)
    prices = search_options.once_each("--price", arguments.price)
    search_options.check_prices(prices, profiles)
    if arguments.look_ahead and "steps" in arguments:
        raise UsageError("choose one: --steps runs the first steps only, without looking ahead")
    if arguments.largest[1:]:
        raise UsageError("--largest searches one name; give the other's values with --vary")
    outputs = (getattr(arguments, name) for name in _OUTPUTS)
    request = Request(
        (),
        profiles[0],
        steps=getattr(arguments, "steps", Request.steps),
        look_ahead=0 if "steps" in arguments else arguments.look_ahead or LOOK_AHEAD_SECONDS,
        conf=arguments.conf,
        keep_going=arguments.keep_going,
        remedies=arguments.remedies,
        allow_writes=arguments.allow_writes,
        stdout=2 if STDOUT in outputs else None,
        rank=arguments.rank,
        total_steps=arguments.total_steps,
        verbose=arguments.verbose,
        workload=None if arguments.requests is None else parse_workload(arguments.requests),
    )
    return Question(
        request,
        arguments.program,
        profiles,
        search_options.once_each("--vary", arguments.vary),
        next(iter(arguments.largest), None),
        arguments.world_size,
        arguments.cards,
        prices,
    )


def _plan(question: Question, arguments: argparse.Namespace, interrupt: Event) -> ExitCode:
    from torchkeel.plan.answer import answer
    from torchkeel.plan.views.as_json import plan_json
    from torchkeel.plan.views.remedies import progress
    from torchkeel.plan.views.terminal import show_plan

    request = question.request_for(question.profiles[0], {})
    plan = answer(request, interrupt, lambda remedy: tell(progress(remedy)))
    if arguments.requests and plan.fits and not plan.server:
        tell("--requests had no effect, since the program started no server")
    if arguments.rank and plan.devices[0].pid and not plan.world_size:
        tell("--rank had no effect, since no launcher started the program; add --world-size")
    try:
        if arguments.json is not None:
            write_json(arguments.json, plan_json(plan))
        if arguments.html:
            from torchkeel.plan.views.page import write_plan_page

            write_plan_page(plan, arguments.html)
        _write_recordings(plan, arguments)
    finally:  # a full disk mustn't cost the verdict too
        show_plan(plan, verbose=arguments.verbose)
    was_interrupted = plan.stop.reason == "signal" or interrupt.is_set()
    return ExitCode.INTERRUPTED if was_interrupted else _EXIT_CODES[plan.verdict.value]


def _search(question: Question, arguments: argparse.Namespace, interrupt: Event) -> ExitCode:
    from torchkeel.plan.search.searcher import search
    from torchkeel.plan.views.as_json import search_json
    from torchkeel.plan.views.search import progress
    from torchkeel.plan.views.terminal import show_search

    if arguments.remedies:
        raise UsageError("--remedies needs one plan: give it one card, and no --largest or --vary")
    if arguments.allow_writes:
        raise UsageError("a search keeps no files, so leave --allow-writes off")
    for name in _OUTPUTS_OF_ONE_PLAN:
        if getattr(arguments, name) and question.row_count > 1:
            raise UsageError(f"--{name} needs a single plan, so give it one card and no --vary")
    result = search(question, lambda plan, values: tell(progress(plan, values)), interrupt)
    try:
        if arguments.json is not None:
            write_json(arguments.json, search_json(result))
        if arguments.html:
            from torchkeel.plan.views.page import write_search_page

            write_search_page(result, arguments.html)
        if len(result.rows) == 1:
            _write_recordings(result.rows[0].plan, arguments)
    finally:
        show_search(result, verbose=arguments.verbose)
    return ExitCode.INTERRUPTED if result.was_interrupted else _EXIT_CODES[result.verdict.value]


@contextlib.contextmanager
def _interrupted_by_signals() -> Iterator[Event]:
    interrupt = Event()
    before = {
        number: signal.signal(number, lambda *_: interrupt.set())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        yield interrupt
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _parse_steps(text: str) -> int | None:
    try:
        return None if text == "all" else options.parse_count(text)
    except UsageError as error:
        raise UsageError(f"{error}, nor 'all'") from None


def _parse_rank(text: str) -> int:
    try:
        return 0 if text == "0" else options.parse_count(text)
    except UsageError:
        raise UsageError(f"{text!r} is not a rank: they count from 0") from None


def _write_trace(plan: "Plan", path: str) -> None:
    from torchkeel.plan.views.trace import trace_json

    if trace := trace_json(plan):
        write_json(path, trace, indent=None)
    else:
        tell("the plan has no predicted time, so there is no trace")


def _write_recordings(plan: "Plan", arguments: argparse.Namespace) -> None:
    if arguments.trace:
        _write_trace(plan, arguments.trace)
    if record := arguments.record:
        from torchkeel.snapshots.writing import save

        if not any(device.snapshot for device in plan.devices):
            tell("nothing was recorded, so there is no snapshot")
        stem, suffix = os.path.splitext(record)
        first = plan.devices[0]
        for device in plan.devices[:1] if record == STDOUT else plan.devices:
            label = f".pid{device.pid}" * (device.pid != first.pid)
            label += f".{plan.card.device_type}{device.device}" * (device.device != first.device)
            if device.snapshot:
                save(device.snapshot, stem + label + suffix)
