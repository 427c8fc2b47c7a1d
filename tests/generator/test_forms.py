"""The forms of a script."""


def test_lean_is_another_spelling_of_full(lab):
    assert lab.text(script="lean") == lab.text(script="full") == lab.text()
