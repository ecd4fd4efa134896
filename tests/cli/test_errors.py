from pathlib import Path

import pytest

BAD = {
    "plan nets.py -b 50%": "nets.py:build",
    "plan hf: -b 50%": "Cannot read the target",
    "plan absent.py:build -b 50%": "no file absent.py",
    "plan absent.package:build -b 50%": "No module named 'absent'",
    "plan nets.py:biuld -b 50%": "It defines block, Net",
    "plan nets.py:nothing -b 50%": "It gives None",
    "plan nets.py:batch -b 50%": "It gives (Tensor)",
    "plan nets.py:broken -b 50%": "KeyError: 'no checkpoint' (",
    "plan nets.py:leaves -b 50%": "SystemExit",
    "plan nets.py:bare -b 50%": "with no --input",
    "plan nets.py:bare -b 50% -i 4x31": "with the inputs 4x31:float32",
    "plan nets.py:bare -b 50% -i 4by32": "Cannot read the input",
    "plan nets.py:bare -b 50% -i 0x32": "must be positive",
    "plan nets.py:bare -b 50% -i 4x32:real": "Unknown dtype",
    "plan nets.py:bare -b 50% -i x=4x32 -i x=4x32": "given twice",
    "plan nets.py:build -b 50% --dtype int8": "not a floating-point",
    "plan nets.py:build -b 50% --device H9000": "H100",
    "plan nets.py:build -b 50% --device cuda:99": "no device cuda:99",
    "plan nets.py:build -b 50% --keep head": "matches no module",
    "plan nets.py:moved -b 50% --device H100": "must not move or read them",
    "plan hf:./absent -b 50%": "no folder or config file",
    "plan nets.py:build -b 1,5GB": "comma",
    "plan nets.py:build -b 8": '"8GiB"',
    "plan nets.py:build -b -1GB": "positive",
    "plan nets.py:build -b absent.json": "absent.json: No such file",
    "plan nets.py:build -b 50% -o absent/plan.json": "no folder absent",
    "plan nets.py:build -b 50% -o .": "not a file",
    "plan nets.py:build -b 50% -o nets.py": "already reads or writes",
    "plan nets.py:build -b 50% -o a --html a": "already reads or writes",
    "show stored.json --html stored.json": "already reads or writes",
    "show absent.json": "No such file",
    "show nets.py": "not JSON",
    "show .": "directory",
    "solve nets.py -b 50%": "not a graph file",
    "solve stored.json -b auto": "names no device",
    "solve stored.json -b 50% --time-limit 0": "time limit",
    "sweep stored.json --device H100": "already costed",
    "verify nets.py:build -b 50% --device H100": "cpu or cuda",
    "verify nets.py:on_meta -b 50%": "meta device",
    "export nets.py:build -b 50% -o out --compile": "--compile",
    "max-batch-size nets.py:build -b min": "Give a size",
}


@pytest.mark.parametrize("line", BAD)
def test_bad_input_gets_one_message_and_changes_no_file(shell, stored_plan, line):
    def files():
        return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}

    before = files()
    assert BAD[line] in shell.error(line)
    assert files() == before


@pytest.mark.parametrize("hub", ["timm", "torchvision"])
def test_a_misspelt_model_gets_a_suggestion(shell, hub):
    pytest.importorskip(hub)
    assert "resnet50" in shell.error(f"plan {hub}:resnet-50 -b 50%")


def test_a_syntax_error_names_its_line(shell):
    Path("typo.py").write_text("\ndef build(:\n")
    assert "typo.py, line 2" in shell.error("plan typo.py:build -b 50%")


def test_not_fitting_has_its_own_status_and_says_what_would(shell):
    message = shell.error("plan nets.py:shallow -b 1% -o plan.json", status=3)
    assert "first call" not in message
    assert not Path("plan.json").exists()
    minimum_bytes = shell.json("plan nets.py:shallow -b 1%", status=3)["minimum_bytes"]
    assert f"{minimum_bytes:,} bytes" in message
    shell.run(f"plan nets.py:shallow -b {minimum_bytes}")


def test_debug_shows_the_traceback(shell):
    assert "in broken" in shell.run("plan nets.py:broken -b 50% --debug", status=2).stderr
