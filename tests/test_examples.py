"""Short runs of the examples."""

import math
import re

import char_gpt
import convlstm
import pytest
from PIL import Image


def test_char_gpt_learns_a_text_file(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(char_gpt, "LAYERS", 1)
    (path := tmp_path / "text.txt").write_bytes(("\ufeff" + "the naïve fox jumps.\r\n" * 300).encode())
    char_gpt.main([str(path), "--steps", "60"])
    output = capsys.readouterr().out
    assert "naïve fox" in output and "\ufeff" not in output
    assert float(re.fullmatch(r"held-out loss (\S+)", output.splitlines()[-1])[1]) < math.log(18) / 4


@pytest.mark.parametrize(
    ("contents", "cause"), [(b"short", "at least 650"), (b"\xff" * 999, "UTF-8"), (None, "No such")]
)
def test_char_gpt_names_what_is_wrong_with_a_file(contents, cause, tmp_path, capsys):
    if contents:
        (tmp_path / "text").write_bytes(contents)
    with pytest.raises(SystemExit):
        char_gpt.main([str(tmp_path / "text")])
    assert cause in capsys.readouterr().err


def test_convlstm_beats_repeating_the_last_frame(tmp_path, capsys):
    convlstm.main(["--steps", "40", "--output", str(tmp_path / "frames.png")])
    error, still = map(float, re.findall(r"\d\.\d{4}", capsys.readouterr().out.splitlines()[-1]))
    assert error < 0.6 * still
    assert Image.open(tmp_path / "frames.png").getextrema()[1] == 255
