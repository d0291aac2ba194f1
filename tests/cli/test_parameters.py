import pytest
import typer

from sentkit.cli.app import app


def iter_commands(command, words=()):
    if not hasattr(command, "commands"):
        yield words, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from iter_commands(subcommand, (*words, name))


COMMANDS = dict(iter_commands(typer.main.get_command(app)))


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_every_command_rejects_a_repeated_single_value_option(words):
    command = COMMANDS[words]
    for parameter in command.params:
        if parameter.param_type_name == "option" and not (parameter.multiple or parameter.is_flag):
            option = parameter.opts[0]
            with pytest.raises(Exception, match=f"{option} takes one value, but was given 2 times"):
                command.make_context(words[-1], [option, "1", f"{option}=2"])


def test_a_repeated_option_is_a_usage_error(cli):
    result = cli("train", "posts.csv", "--out", "first", "--out", "second")
    assert (result.status, result.out) == (2, "")
    assert "--out takes one value" in result.err


def test_lists_flags_and_arguments_that_look_like_options_may_repeat():
    arguments = ["--input=a", "--input=b", "--json", "--json", "--url", "--url", "--", "--url", "--url"]
    parameters = COMMANDS["predict",].make_context("predict", arguments).params
    assert (len(parameters["input_path"]), parameters["url"], len(parameters["texts"])) == (2, "--url", 2)
