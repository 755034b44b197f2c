import pytest

from owlbench import Vocabulary
from owlbench._internal.prompt_notices import log_prompt_notices, make_prompt_notices


@pytest.mark.parametrize(
    "prompt",
    [
        "dog, remote",
        "dog,remote",
        "dog . remote .",
        "dog. remote.",
        "dog.remote",
        "dog; remote",
        "dog | remote",
        "[dog, remote]",
        "['dog', 'remote']",
        "dog\nremote",
    ],
)
def test_list_in_one_prompt_gets_a_notice_with_its_items(prompt):
    [notice] = make_prompt_notices(Vocabulary({"name": prompt}))
    assert notice.startswith(f"{prompt!r} was read as one prompt")
    assert notice.endswith("['dog', 'remote']")


@pytest.mark.parametrize(
    "prompt",
    ["cat!", "a dog.", "dog .", "St. Bernard", "1,000 yen note", "3.5 mm jack", "a .22 shell", "café", "phở"],
)
def test_ordinary_prompt_gets_no_notice(prompt):
    assert make_prompt_notices(Vocabulary([prompt], templates="a photo, with a {}.")) == []


@pytest.mark.parametrize("text", ["狗", "собака", "كلب", "σκύλος", "개", "कुत्ता", "red 犬"])
def test_non_latin_phrase_template_or_background_gets_a_notice(text):
    for vocabulary in (
        Vocabulary([text]),
        Vocabulary(["dog"], templates=text + " {}"),
        Vocabulary(["dog"], background=text),
    ):
        [notice] = make_prompt_notices(vocabulary)
        assert "reads English" in notice
        assert text in notice
    assert make_prompt_notices(Vocabulary({text: "dog"})) == []


def test_notices_are_logged_once_for_each_vocabulary(caplog):
    for prompt in ("yak, gnu", "yak, gnu", "yak, emu"):
        log_prompt_notices(Vocabulary([prompt]))
    assert [message[:10] for message in caplog.messages] == ["'yak, gnu'", "'yak, emu'"]
