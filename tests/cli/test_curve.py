"""The loss curve in the terminal."""

from uzaleat.cli.display import Curve


def curve_of(losses, done=1.0):
    curve = Curve()
    for step, loss in enumerate(losses):
        curve.add(done * step / (len(losses) - 1), loss, 3.0 if step >= len(losses) // 2 else None)
    return curve


def test_a_falling_loss_in_plain_text():
    assert [line.rstrip() for line in curve_of([6, 4.1, 1]).lines(21, plain=True)] == [
        "  6.000 |...",
        "        |  ....",
        "        |     ...",
        "        |      o..",
        "        |         ..",
        "  1.000 |          ..",
    ]


def test_it_grows_with_the_run_and_fits_the_width():
    lines = curve_of([9, *(5 - step / 100 for step in range(200))], done=0.5).lines(49)
    assert {len(line) for line in lines} == {49} and max(len(line.rstrip()) for line in lines) in (29, 30)
    assert float(lines[0].split()[0]) < 5  # the first fall is left out


def test_nothing_is_drawn_of_a_flat_loss_or_in_no_room():
    assert curve_of([3, 3, 3]).lines(80) == curve_of([6, 4, 1]).lines(10) == Curve().lines(80) == []
