"""Each option is declared once, and the functions and the commands follow that declaration."""

import ast
import dataclasses
import inspect
import pickle
from pathlib import Path

import click
import pytest

import formlets
from formlets.cli.main import command
from formlets.core import options
from formlets.core.option_types import Options

GROUPS = {
    name: group
    for name, group in vars(options).items()
    if isinstance(group, type) and issubclass(group, Options)
}
COMMANDS = {
    **{name: (member, formlets) for name, member in command.commands.items() if name != "model"},
    **{
        f"model {name}": (member, formlets.model)
        for name, member in command.commands["model"].commands.items()
    },
}
COMMAND_LINE_ONLY = {"as_json", "verbose", "output"}


def list_flags(member):
    return [
        parameter
        for parameter in member.get_params(click.Context(member))
        if isinstance(parameter, click.Option)
        and parameter.expose_value
        and parameter.name not in COMMAND_LINE_ONLY
    ]


@pytest.mark.parametrize("name", COMMANDS)
def test_command_and_function_have_same_options(name):
    member, module = COMMANDS[name]
    function = getattr(module, member.name)
    parameters = inspect.signature(function).parameters
    flags = {flag.name for flag in list_flags(member)}
    keywords = {name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY}
    assert keywords - {"client", "progress"} <= flags
    assert all(f"- {name} : " in function.__doc__ for name in flags - parameters.keys())


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_default_of_function(name):
    member, module = COMMANDS[name]
    parameters = inspect.signature(getattr(module, member.name)).parameters
    defaults = {
        flag.help: parameters[flag.name].default for flag in list_flags(member) if flag.name in parameters
    }
    for help, default in defaults.items():
        if default is not None and default is not False and default not in ((), inspect.Parameter.empty):
            assert help.endswith(f"[default: {default}]")


def iter_positional_names(arguments):
    for argument in arguments:
        if isinstance(argument, ast.Starred) and isinstance(argument.value, ast.Tuple):
            yield from iter_positional_names(argument.value.elts)
        else:
            yield getattr(argument, "id", None)


@pytest.mark.slow
def test_positional_arguments_follow_declaration_order():
    checked_count = 0
    for path in Path(formlets.__file__).parent.rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_text("utf-8"))):
            name = ast.unparse(call.func).removesuffix(".collect") if isinstance(call, ast.Call) else None
            if name in GROUPS and len(call.args) > 1:
                declared = [option.name for option in dataclasses.fields(GROUPS[name])]
                for actual, expected in zip(iter_positional_names(call.args), declared, strict=False):
                    assert actual in (expected, None), f"{path}:{call.lineno}"
                checked_count += 1
    assert checked_count > 10


def test_none_selects_default():
    assert options.ModelOptions(points=None, match=None) == options.ModelOptions(points=128, match="elastic")
    assert options.CodingOptions.collect(None, "spline", 0) == {"basis": "spline", "k": 0}


def test_groups_are_frozen_values():
    group = options.CodingOptions(k=4)
    assert {group: 1}[pickle.loads(pickle.dumps(group))] == 1
    assert group != options.CodingOptions(k=5)
    assert options.ModelOptions() != options.CentralProjectionOptions()
    assert repr(options.ComputeOptions(2)) == "ComputeOptions(workers=2, cluster=None)"
    with pytest.raises(dataclasses.FrozenInstanceError):
        group.k = 5
