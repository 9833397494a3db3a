"""`torchkeel devices`: this machine and the device profiles, or one profile in full."""

import argparse

from torchkeel.base.files import STDOUT, write_json
from torchkeel.cli.exit_code import ExitCode
from torchkeel.cli.options import add_outputs, check_outputs
from torchkeel.hardware.catalog import device_profiles, find_profile, user_files
from torchkeel.hardware.describe import describe_machine, describe_profile
from torchkeel.report.devices_view import show_overview, show_profile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="*", help="a profile, such as A100 80GB")
    add_outputs(parser, "json")


def execute(arguments: argparse.Namespace) -> ExitCode:
    check_outputs(arguments, *map(str, user_files()))
    chosen = [find_profile(" ".join(arguments.name))] if arguments.name else device_profiles()
    profiles = [describe_profile(profile) for profile in chosen]
    machine = None if arguments.name else describe_machine()
    if arguments.json is not None:
        write_json(arguments.json, {"machine": machine, "devices": profiles})
    if arguments.json == STDOUT:
        return ExitCode.OK
    if machine is None:
        show_profile(profiles[0])
    else:
        show_overview(machine, profiles)
    return ExitCode.OK
