"""The help pages, and the message for a wrong flag."""

import re

import pytest

from treadle.cli.flags import parse
from treadle.errors import InputError
from treadle.vision.options.recipe import GROUPS, HINTS, OPTIONS, Recipe, in_group, spellings

ALL_FLAGS = {*OPTIONS, "config", "config-path", "resume", "dry-run"}


@pytest.fixture
def help_page(capsys):
    def show(words):
        with pytest.raises(SystemExit) as stopped:
            parse(words.split())
        assert stopped.value.code == 0
        return capsys.readouterr().out

    return show


def flags_on(page):
    return re.findall(r"^  --([\w-]+)", page, re.M)


def refusal(words):
    with pytest.raises(InputError) as error:
        parse(words.split())
    return str(error.value)


@pytest.mark.parametrize("words", ["train --help", "train -h", "train photos --help", "train --help photos"])
def test_the_first_help_page_has_a_dozen_flags_and_names_the_other_groups(words, help_page):
    page = help_page(words)
    assert {"run-dir", "time-limit", "weights", "resume"} <= set(flags_on(page))
    assert len(flags_on(page)) <= 12
    assert "treadle train --help GROUP" in page
    assert all(f"\n  {group} " in page for group in [*GROUPS, "all"])


def test_each_flag_is_in_exactly_one_help_group_and_in_all(help_page):
    by_group = [flag for group in GROUPS for flag in flags_on(help_page(f"train --help {group}"))]
    assert sorted(by_group) == sorted(ALL_FLAGS) == sorted(flags_on(help_page("train --help all")))


def test_graphcores_flags_have_a_help_group_of_their_own(help_page):
    assert {"config-path", "mlperf-logging", *in_group(HINTS)} <= set(flags_on(help_page("train --help graphcore")))


def test_summary_shows_the_pipeline_flags_first_and_only_flags_that_it_takes(help_page):
    assert "pipeline-stages" in flags_on(help_page("summary --help"))
    assert set(flags_on(help_page("summary --help all"))) == ALL_FLAGS - {"resume", "dry-run"}


@pytest.mark.parametrize("command", ["train", "summary"])
def test_every_spelling_of_every_flag_is_parsed(command):
    spelled = {flag: name for name in OPTIONS for flag in spellings(name)}
    options = parse([command, *(f"{flag}=1" for flag in spelled)]).options
    assert options.keys() == OPTIONS.keys()


@pytest.mark.parametrize(
    ("command", "typo", "flag"),
    [
        ("train", "--time_limit", "--time-limit"),
        ("train", "--wieghts", "--weights"),
        ("train", "--batchsize=8", "--batch-size"),
        ("train", "--center-crop", "--centre-crop"),
        ("train", "--sede", "--seed"),
        ("train", "--LR", "--lr"),
        ("train", "-epochs", "--epochs"),
        ("train", "--half-partails", "--half-partials"),
        ("summary", "--pipline-stages", "--pipeline-stages"),
        ("evaluate RUN", "--spilt", "--split"),
        ("predict RUN PATH", "--trustcode", "--trust-code"),
        ("export RUN --to FILE", "--bset", "--best"),
        ("", "--verison", "--version"),
    ],
)
def test_a_misspelt_flag_gets_a_suggestion(command, typo, flag):
    assert refusal(f"{command} {typo}").endswith(f"; did you mean {flag}?")


@pytest.mark.parametrize("command", ["train", "summary", "evaluate RUN", "predict RUN PATH", "export RUN --to FILE"])
def test_an_unrelated_flag_gets_no_suggestion(command):
    for word in ["verbose", "output", "num-workers", "num-classes", "dropout", "sort", "opset"]:
        assert refusal(f"{command} --{word} 1") == f"there is no flag --{word}"


def test_an_unrelated_recipe_key_gets_no_suggestion():
    with pytest.raises(InputError, match=r"there is no option 'num-classes'$"):
        Recipe.from_options({"num-classes": 5})
