import numpy as np
import pytest

import uzaleat
from uzaleat.errors import OptionError
from uzaleat.options import duration_text, seconds_of


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("10m", 600), ("1.5H", 5400), ("1h30m", 5400), ("2 minutes", 120), (45, 45), ("1234567", 1234567)],
)
def test_a_time_is_read_and_written(text, seconds):
    assert seconds_of(text, "time") == seconds == seconds_of(duration_text(seconds), "time")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"time": text}, "--time must be a time") for text in ["", "0", "-5s", "10ms", "1h30", "2d", "soon"]),
        *(({"steps": value}, "--steps must be a whole number") for value in [0, 1.5, "5", True]),
        *(({"lr": value}, "--lr must be a number above 0") for value in [0, np.nan, np.inf]),
        ({"steps": 1, "epochs": 1}, "--epochs and --steps exclude"),
        ({"arch": "gpt", "plugin": "a.gutr"}, "--arch and --plugin exclude"),
        ({"precision": "int4"}, "--precision must be"),
        ({"learning_rate": 1}, "no option 'learning_rate'"),
    ],
    ids=str,
)
def test_an_impossible_option_is_named(train, options, message):
    with pytest.raises(OptionError, match=message):
        train(**options)


def test_numbers_may_be_numpys(train):
    train(hidden=np.int64(32), steps=np.int32(2), lr=np.float32(0.5))
    assert uzaleat.load().info()["step"] == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"haeds": 2}, "no setting 'haeds'; it has dropout, heads"),
        ({"hidden": "wide"}, "use --hidden"),
        ({"heads": "x"}, "heads"),
    ],
)
def test_an_impossible_setting_is_named(train, settings, message):
    with pytest.raises(uzaleat.UzaleatError, match=message):
        train(settings=settings)
