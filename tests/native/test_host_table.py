"""The host's tensors, through the C functions that a plugin calls."""

import numpy as np
import pytest

import uzaleat
from uzaleat.backends.cpu import CpuBackend
from uzaleat.engine import Device, Workspace
from uzaleat.plugins.native.abi import constants as c
from uzaleat.plugins.native.abi import ffi
from uzaleat.plugins.native.host_table import HostTable


class CountingBackend(CpuBackend):
    loads = 0

    def load(self, plan, variables):
        self.loads += 1
        return super().load(plan, variables)


class Caller:
    """Calls the table's function pointers as C would, and raises where one fails."""

    def __init__(self, backend):
        self._table = HostTable(Workspace(Device(backend)))

    def call(self, name, *arguments):
        if getattr(self._table.struct, name)(*arguments) != c.UZ_OK:
            raise RuntimeError(ffi.string(self._table.struct.last_error()).decode())

    def variable(self, values):
        values, made = np.array(values, np.float32), ffi.new("UzTensor *")
        self.call("create", list(values.shape), values.ndim, c.UZ_FLOAT32, made)
        self.call("upload", made[0], ffi.from_buffer(values), values.nbytes)
        return made[0]

    def op(self, name, *arguments):
        def value(argument):
            kinds = {int: (c.UZ_TENSOR, "tensor"), float: (c.UZ_REAL, "real")}
            return {"kind": kinds[type(argument)][0], kinds[type(argument)][1]: argument}

        made = ffi.new("UzTensor *")
        self.call("op", name.encode(), ffi.new("UzValue[]", list(map(value, arguments))), len(arguments), made, [1])
        return made[0]

    def gradient(self, loss, tensor):
        self.call("gradients", loss, [tensor], 1, made := ffi.new("UzTensor *"))
        return made[0]

    def read(self, tensor, count):
        self.call("read", tensor, values := ffi.new("float[]", count), 4 * count)
        return list(values)


@pytest.fixture
def backend():
    return CountingBackend(1)


@pytest.fixture
def host(backend):
    return Caller(backend)


def test_descent_with_new_data_and_rates_builds_its_plans_once(host, backend):
    w, expected = host.variable([1, -2]), np.array([1.0, -2])
    for step in range(10):
        x, rate = host.variable([step, 1]), 0.3 / (step + 1)
        loss = host.op("sum", host.op("square", host.op("subtract", w, x)))
        host.call("assign", [w], [host.op("subtract", w, host.op("multiply", host.gradient(loss, w), rate))], 1)
        host.call("release", x)
        expected -= rate * 2 * (expected - [step, 1])
    assert backend.loads == 2  # the first step found w still a constant
    assert host.read(w, 2) == pytest.approx(expected, rel=1e-5)


def test_assignments_see_the_old_values(host):
    a, b = host.variable([1, 2]), host.variable([3, 4])
    for _ in range(3):
        host.call("assign", [a, b], [b, a], 2)
    assert (host.read(a, 2), host.read(b, 2)) == ([3, 4], [1, 2])


def test_a_result_outlives_the_handles_that_made_it(host):
    a = host.variable([1, 2])
    host.call("assign", [a], [a], 1)
    doubled = host.op("add", a, a)
    host.call("release", a)
    assert host.read(doubled, 2) == [2, 4]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda host, x: host.op("frobnicate", x), "no op called 'frobnicate'"),
        (lambda host, x: host.op("add", x), "add: missing a required argument"),
        (lambda host, x: host.op("add", x, 99), "tensor 99 does not exist"),
        (lambda host, x: host.op("causal_conv", x, x), r"got \[2\] and \[2\]"),
        (lambda host, x: host.read(x, 3), "takes 8 bytes, and the plugin gave 12"),
        (lambda host, x: host.gradient(x, x), "one number"),
        (lambda host, x: host.call("assign", [host.op("exp", x)], [x], 1), "only a variable"),
        (lambda host, x: host.call("create", [0], 1, c.UZ_FLOAT32, [0]), "length of 1 or more"),
        (lambda host, x: host.call("create", ffi.NULL, 2, c.UZ_FLOAT32, [0]), "not null"),
    ],
)
def test_misuse_gives_a_status_and_a_text(host, misuse, message):
    with pytest.raises(RuntimeError, match=message):
        misuse(host, host.variable([1, 2]))


def test_a_plugin_with_its_own_rule_passes_check(build):
    verdict = uzaleat.check(build("own_rule.cpp"))
    assert verdict.ok, verdict.findings


@pytest.mark.parametrize(("value", "message"), [("0", "copies must be above zero"), ("many", "must be a whole number")])
def test_an_exception_in_the_wrapper_becomes_a_message(train, build, value, message):
    with pytest.raises(uzaleat.UzaleatError, match=f"libown_rule.so, in model_init, failed: .*{message}"):
        train(model_so=build("own_rule.cpp"), settings={"copies": value})


def test_a_scan_in_cpp_trains_to_the_bits_of_the_same_one_in_gutr(train, build, here, weight_bits):
    (here / "same.gutr").write_text("""
        fn step(h, x) { next = tanh(matmul(h, param("u", [H, H], std = 0.1)) + x); return [next, next]; }
        fn forward(tokens) {
            x = embedding(param("embed", [V, H], std = 1.0), tokens);
            return matmul(scan(step, zeros([H]), x), param("head", [H, V]));
        }""")
    train(plugin="same.gutr", model="gutr.uleat")
    train(model_so=build("recurrent.cpp"))
    assert weight_bits() == weight_bits("gutr.uleat")
    with pytest.raises(uzaleat.UzaleatError, match="in model_forward, failed: thrown within the step"):
        train(model_so=build("recurrent.cpp"), model="wrong.uleat", settings={"wrong": True})
