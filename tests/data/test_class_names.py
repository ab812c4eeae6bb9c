import pytest

from wsod.data.dataset import match_class_names


@pytest.mark.parametrize(
    ("names", "classes", "aliases", "expected"),
    [
        (["Cat", "cats", "Cat"], ["dog", "cat"], {}, {"Cat": 1}),
        (["k", "K"], ["K", "k"], {}, {"k": 1, "K": 0}),
        (["k", "K"], ["K"], {}, {"K": 0}),
        (["Ab"], ["AB", "ab"], {}, {}),
        (["Airplane"], ["aeroplane"], {"airplane": "aeroplane"}, {"Airplane": 0}),
        (["car"], ["vehicle", "car"], {"car": "vehicle"}, {"car": 1}),
        (["car"], ["CAR", "vehicle"], {"car": "vehicle"}, {"car": 1}),
    ],
)
def test_names_match_exactly_then_by_alias_then_normalized(names, classes, aliases, expected):
    assert match_class_names(names, classes, aliases) == expected
