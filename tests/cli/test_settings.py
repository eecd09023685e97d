"""ddbias.toml, the help by topic, and output that is redirected. The one server is a mock on loopback."""

import io
import json
import re
import sys
import threading
from pathlib import Path

import pandas as pd
import pytest
import typer

from ddbias_llm.cli import app, main, settings
from ddbias_llm.cli.running import _commands_of
from tests.scorers.served.host import Host

PAIR = ("--baseline", "v1", "--candidate", "v2")
COMMANDS = dict(_commands_of(typer.main.get_command(app)))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "clone").mkdir()
    monkeypatch.chdir(tmp_path / "clone")
    rows = [(f"Q{n}", name, f"{name} says {n}", 1 + n % 5) for n in range(15) for name in ("v1", "v2")]
    sheet = pd.DataFrame(rows, columns=["context", "system", "text", "judge"])
    sheet.to_csv("judged.csv", index=False)
    sheet.assign(label=sheet["judge"]).to_csv("clean.csv", index=False)
    sheet.assign(judge=sheet["judge"].gt(2).map({True: "yes", False: "no"})).to_csv("words.csv", index=False)


def write(text, path="ddbias.toml"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def taken(text, command, *typed):
    """Return what a command takes from a file, as its flags would be typed."""
    write(text)
    words = settings.SettingsFile.read(Path("ddbias.toml"), False, COMMANDS).words_for(command, typed)
    return " ".join(part for key in words for part in settings._parts(key, words[key]))


def test_a_flag_overrides_a_section_and_that_the_top(ddbias):
    def margin(*flags):
        status, out, err = ddbias("compare", "judged.csv", *PAIR, *flags)
        assert status == 3, err
        return json.loads(out)["margin"], err.splitlines()[0]

    write("scale = [1, 5]\njson = true\nmargin = 0.1\nproxy = 'city'\n[compare]\nmargin = 0.3\n[audit]\nlevel = 0.5")
    assert margin() == (0.3, "Settings from ddbias.toml: --margin 0.3 --scale 1 5 --json")
    assert margin("--margin", 0.4)[0] == 0.4
    assert margin("--no-config", "--json", "--scale", 0, 10)[0] == 0.5
    write("scale = [1, 9]\njson = true", "other.toml")
    assert margin("--config", "other.toml") == (0.4, "Settings from other.toml: --scale 1 9 --json")


def test_choices_override_a_scale_in_the_file(ddbias):
    write("scale = [1, 5]\nstep = 0.5")
    status, out, err = ddbias("compare", "words.csv", *PAIR, "--choices", "no,yes", "--json")
    assert (status, json.loads(out)["margin"]) == (3, 0.05), err


@pytest.mark.parametrize(
    ("text", "command", "typed", "expected"),
    [
        ("scale = [1, 5]\nseed = 3", "audit", ["classes"], "--seed 3"),
        ("classes = ['a', 'b c']\n[audit]\nscale = [1, 5]", "label", [], "--classes 'a,b c'"),
        ("classes = ['a', 'b']\n[audit]\nscale = [1, 5]", "audit", [], "--scale 1 5"),
        ("choices = {poor = 1, fair = 2.5}", "audit", [], "--choices poor=1,fair=2.5"),
        ("template = 'x'\nno-text = true", "audit", ["instruction-file", "text-column"], ""),
        ("json = true\n[audit]\njson = false", "audit", [], ""),
        (
            "baseline = 3.10\nscore-column = ['a', 'b']",
            "compare",
            [],
            "--baseline 3.10 --score-column a --score-column b",
        ),
        ("baseline = 'a'\nmargin = 0.2\nrubric = 'r.txt'\nk = 9", "label", [], "-k 9"),
        ("baseline = 'a'\nrubric = 'r.txt'\nk = 9", "label", ["page"], "--rubric r.txt -k 9"),
        ("baseline = 'a'\nk = 9", "label", ["page", "candidate"], "--baseline a"),
        ("k = 9", "compare", [], ""),
        (
            "scale = [1, 5]\nclean = 'a.csv'\ngroup = 'g'\ntimeout = 5\nlevel = 0.8",
            "predict",
            ["fitted"],
            "--level 0.8",
        ),
        ("scale = [1, 5]\nclean = 'a.csv'", "fit", ["fitted"], "--clean a.csv"),
        ("seed = 1\n[yelp.run]\nepochs = 2", "yelp run", [], "--epochs 2 --seed 1"),
    ],
)
def test_a_command_takes_what_it_has_a_use_for(text, command, typed, expected):
    assert taken(text, command, *typed) == expected


def test_the_manuals_file_is_sound():
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text(encoding="utf-8")
    text = manual.partition("```toml")[2].partition("```")[0]
    assert (
        taken(text, "compare", "margin")
        == "--json --scale 1 5 --score-column gpt --score-column claude --labels labels"
    )


def test_the_rules_name_only_flags_that_exist():
    named = {key for pair in (*settings.RIVALS, *settings.NEEDS) for side in pair for key in side}
    named |= {key for pair in settings.UNUSED_WITH.items() for key in (pair[0], *pair[1])}
    assert named <= {key for command in COMMANDS.values() for key in settings.options_of(command)}


def test_paths_are_relative_to_the_file_and_a_required_flag_may_be_in_it(ddbias):
    write("input = '../clean.csv'\nclean = '../clean.csv'\noutput = 'out.csv'\nscale = [1, 5]", "conf/my.toml")
    status, _, err = ddbias("predict", "--config", "conf/my.toml", "--score-column", "judge")
    assert status == 0 and len(pd.read_csv("conf/out.csv")) == 30, err


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("margn = 0.2", "'margn' is not known. The nearest is 'margin'"),
        ("[audit]\nscore_column = 'a'", "under [audit] is not known. The nearest is 'score-column'"),
        ("[comapre]\nmargin = 0.2", "The nearest is 'compare'"),
        ("[yelp.runs]\nepochs = 2", "The nearest is 'run'"),
        ("[audit]\nmargin = 0.2", "no flag of that command"),
        ("config = 'other.toml'", "'config' is not known"),
        ("scale = 1 5", "not valid TOML"),
        ("scale = 5", "a list of 2 values"),
        ("json = 'no'", "true or false"),
        ("margin = true", "not True"),
        ("margin = 'wide'", "--margin"),
        ("choices = ['no', 'yes, mostly']", "comma"),
        ("labels = ''", "labels is empty"),
        ("api-key-env = 'SOME_SECRET'", "cannot say which key"),
        ("markdown = '../summary.md'", "leads out of its folder"),
        ("markdown = 'link/summary.md'", "leads out of its folder"),
        ("labels = '..'", "leads out of its folder"),
        ("markdown = '.git/config'", "hidden file"),
    ],
)
def test_a_mistake_or_an_overreach_is_named(ddbias, text, said):
    Path("link").symlink_to("..")
    write(text)
    status, _, err = ddbias("compare", "judged.csv", *PAIR)
    assert status == 2 and said in err and "ddbias.toml" in err, err
    assert not Path("../summary.md").exists()


def test_a_file_that_is_only_found_lets_in_no_other_machine_and_sends_no_texts_to_one():
    with pytest.raises(ValueError, match="let in other machines"):
        taken("host = '0.0.0.0'", "serve")
    write("server = 'https://judge.invalid'")
    with settings.InUse.of("predict", COMMANDS, {}).running(), pytest.raises(ValueError, match="your texts to judge"):
        settings.check_destination_of_texts("server", "https://judge.invalid")
    with settings.InUse.of("predict", COMMANDS, {"config": "ddbias.toml"}).running():
        settings.check_destination_of_texts("server", "https://judge.invalid")


def test_a_server_in_the_file_gets_no_key(ddbias, monkeypatch):
    monkeypatch.delenv("DDBIAS_KEY_HOSTS", raising=False)
    monkeypatch.setenv("DDBIAS_API_KEY", "made-up")
    pd.read_csv("judged.csv")[:2].to_csv("new.csv", index=False)

    def keys(*flags):
        host.seen.clear()
        status, _, err = ddbias("predict", "--input", "new.csv", *flags)
        assert status == 0 and host.seen, err
        return {request.headers.get("Authorization") for request in host.seen}

    with Host() as host:
        threading.Thread(target=host.serve_forever, args=[0.005], daemon=True).start()
        write(f"server = '{host.url}'\nserver-api = 'chat'\nscale = [1, 5]\ninstruction = 'Judge this.'")
        assert keys() == keys("--config", "ddbias.toml") == {None}
        assert keys("--server", host.url) == {"Bearer made-up"}
        assert ddbias("predict", "--input", "new.csv", "--api-key-env", "DDBIAS_API_KEY")[0] == 2
        assert ddbias("fit", "--clean", "clean.csv", "--second-pass", "solve", "--save", "fit")[0] == 0

        # A saved fit that the file names is held to the same rule. Here, loopback stands for another machine.
        write("fitted = 'fit'")
        monkeypatch.setattr(settings, "LOOPBACK", ())
        host.seen.clear()
        assert "would send your texts" in ddbias("predict", "--input", "new.csv")[2] and not host.seen
        host.shutdown()


def test_help_is_by_topic_and_needs_no_sound_file(ddbias):
    write("not TOML")
    status, out, _ = ddbias("audit", "--help")
    topics = dict(re.findall(r"^(\w.*):\n((?: .*\n)+)", out, re.MULTILINE))
    assert status == 0 and list(topics)[-3:] == ["The model", "The model's server", "Settings"]
    assert "--dtype" in topics["The model"] and "--timeout" in topics["The model's server"]
    assert "--scale " in topics["The scale"] and "--labels" in topics["Labels"]


@pytest.mark.parametrize(("chosen", "shown"), [("", "v1→v2".encode()), ("cp1252", rb"v1\u2192v2")])
def test_redirected_output_takes_any_name(monkeypatch, chosen, shown):
    pd.read_csv("clean.csv").replace("v2", "v1→v2").to_csv("named.csv", index=False)
    pipe = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setenv("PYTHONIOENCODING", chosen)
    monkeypatch.setattr(sys, "stdout", pipe)
    line = "ddbias compare named.csv --baseline v1 --candidate v1→v2 --scale 1 5 --over sheet"
    monkeypatch.setattr(sys, "argv", line.split())
    with pytest.raises(SystemExit) as stop:
        main()
    assert stop.value.code == 0 and shown in pipe.buffer.getvalue()


@pytest.mark.parametrize("answers", [("--scale", 1, 5), ("--classes", "1,2,3,4,5")])
def test_evaluate_takes_the_labelled_rows_of_a_sheet(ddbias, answers):
    sheet = pd.read_csv("clean.csv", dtype=str)
    sheet[:20].to_csv("part.csv", index=False)
    sheet.assign(label=sheet["label"][:20]).to_csv("all.csv", index=False)
    flags = "--score-column", "judge", "--by", "system", "--json", *answers
    (status, out, err), alone = (ddbias("evaluate", "--clean", name, *flags) for name in ("all.csv", "part.csv"))
    assert (status, out) == (0, alone[1]) and "the 20 labelled rows are used, of 30" in err
