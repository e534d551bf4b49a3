"""A broken op is named, with its pack and what is wrong. So is a wrong call of a good one."""

from pathlib import Path

import pytest

from tests.backends.vulkan.devices import open_vulkan
from tests.graph.cases import Case, f, real
from uzaleat import UzaleatError, ops
from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.reference import ReferenceBackend
from uzaleat.graph import TOKENS as T

KINDS = {"reference": ReferenceBackend, "cpu": CpuBackend, "vulkan": open_vulkan}


def run(name, kind="cpu", backward=False):
    return Case(getattr(ops, name), (real(T, 4),), backward=backward).job().run(KINDS[kind]())


def blaming(name, what):
    return pytest.raises(UzaleatError, match=f"(?s)the op {name} of the pack \\w+, .*{what}")


@pytest.mark.parametrize(
    ("name", "what"),
    [
        ("no_subclass", "no subclass of uzaLEAT's PackOp"),
        ("no_width", "lacks the method `width`"),
        ("number_as_parameter", "a fixed number is a field"),
        ("too_many_tensors", "more than 7 tensors"),
        ("all_shared", "some, and not all"),
        ("text_field", "`mode`, which must be a float, int or bool"),
        ("kernel_unnamed", "LIBRARY:FUNCTION"),
        ("zero_width", "gave 0, and must give a whole number"),
        ("library_missing", "no file libabsent.so"),
        ("function_missing", "undefined symbol: absent"),
        ("no_gradient", "has no `gradient`"),
        ("gradient_no_list", "must give a list"),
        ("gradient_misshapen", r"for `x`, which needs float32 \[tokens, 4\]"),
    ],
)
def test_a_mistake_in_the_class(name, what):
    with blaming(name, what):
        run(name, backward="gradient" in name)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "what"),
    [
        ("wrong_shape", r"gave float32 \[16, 3\], and must give real numbers of shape \[16, 4\]"),
        ("raises", r"IndexError.*bad.py:\d+: return x\[len\(x\)\]"),
        ("writes_its_input", "read-only"),
    ],
)
def test_a_mistake_in_the_numpy_version(kind, name, what):
    with blaming(name, what):
        run(name, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_ctrl_c_in_the_numpy_version_comes_through(kind):
    with pytest.raises(KeyboardInterrupt):
        run("interrupted", kind)


@pytest.mark.parametrize(
    ("name", "what"),
    [("shader_missing", "no file absent.spv"), ("shader_uncompiled", "not SPIR-V"), ("shader_of_another", "binding")],
)
def test_a_mistake_in_the_shader(name, what):
    with blaming(name, what):
        run(name, "vulkan")


def test_a_pack_that_cannot_be_imported_harms_only_its_users(add_pack, train):
    add_pack("hollow", lost="absent:Op")
    with blaming("lost", "as it was imported, failed: ModuleNotFoundError"):
        run("lost")
    assert train().steps == 5


def test_two_packs_with_one_name_are_both_named(add_pack):
    add_pack("first", twin="samples.good:MixInC")
    add_pack("second", twin="samples.good:MixInC")
    with pytest.raises(UzaleatError, match="the packs first and second each have an op called 'twin'"):
        run("twin")


def test_a_crash_in_a_kernel_is_laid_at_its_pack(script, notes, tiny_flags):
    Path("m.gutr").write_text(
        'fn forward(t) { return stop_gradient(crashes(embedding(param("e", [V, V]), t))) * param("g", [1]); }'
    )
    said = script("train", "--plugin=m.gutr", "--data", notes, *tiny_flags, "--threads=2", "--steps=1", status=1).stderr
    assert "the op crashes of the pack samples, in its C kernel crash, crashed with a segmentation fault" in said


X, W, SCALE = f.ones([T, 5]), f.ones([5, 3]), f.ones([T, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mix: mix(X, X, SCALE, 1), "`w` is shared by all tokens"),
        (lambda mix: mix(X[:, 0], W, SCALE, 1), "`x` has shape .tokens., and needs a last axis of fixed length"),
        (lambda mix: mix(X, W, f.ones([2, 1]), 1), "must broadcast in all but their last axis"),
        (lambda mix: mix(X, W, 2.0, 1), "`scale` must be a tensor"),
        (lambda mix: mix(X, W, SCALE, 1, 0.5), "`offset` must be a whole number"),
        (lambda mix: mix(X, W, X, 1), r"it takes x \[..., K\]"),
        (lambda mix: f.scan(lambda h, x: [h, mix(x, h, x[:1], 1)], W, X), "cannot change from token to token"),
    ],
)
def test_a_wrong_call(call, message):
    with pytest.raises(UzaleatError, match=message):
        call(ops.mix_in_c)
