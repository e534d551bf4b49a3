"""`uzaleat check` on GUTR files, with no data."""

import json
import re

import pytest

import uzaleat

FIVE = """\
import "parts/table.gutr";
for i = 0, 48 { print("top"); }
fn init(config) { }
fn train_step(input, target, lr) {
    print("sequence", progress().sequence);
    [w, moment] = [table.weight(), param("moment", [V, V], fill = 0)];
    loss = mean(cross_entropy(embedding(w, input), target));
    assign(moment, 0.5 * moment + grad(loss, w));
    assign(w, w - 2 * moment);
    return loss;
}
fn generate(prompt, max_tokens, temperature, top_p) { return [sample_token(embedding(table.weight(), prompt)[-1], 0)]; }
fn save(path) { save_tensors(path, sect { w = table.weight(); }); }
fn load(path) { assign(table.weight(), load_tensors(path).w); }
"""


def write(here, main=FIVE, part='fn weight() { return param("table", [V, V]); }'):
    (here / "parts").mkdir()
    (here / "parts/table.gutr").write_text(part)
    (here / "mine.gutr").write_text(main)


def test_five_functions_with_no_forward_show_their_prints_and_weights(here, script):
    write(here)
    printed, weights, findings, _ = script("check", "mine.gutr").stdout.split("\n\n")
    assert printed.splitlines() == ["top"] * 48 + ["sequence 0", "sequence 1"]
    assert sorted(re.findall(r"(\w+) +\[320, 320\] +102,400", weights)) == ["moment", "table"]
    assert re.search(r"ok +saving", findings)


def test_a_mistake_in_an_import_is_placed_and_shown_once(here, script):
    write(here, part="fn weight() {\n return prama();\n}")
    output = script("check", "mine.gutr", status=1).stdout
    assert output.count("called at mine.gutr:6:20") == 1
    assert re.search(r"FAILED +learning +parts/table.gutr:2:9: unknown name `prama`. Did you mean `param`", output)
    assert re.search(r"FAILED +seeding +as in learning", output)


@pytest.mark.full
def test_an_imported_models_weights_come_under_its_name(here):
    write(here, 'import "rnn" as net { H = 8; L = 1; }\nforward = net.forward;')
    verdict = uzaleat.check("mine.gutr")
    assert verdict.ok, verdict.findings
    assert (verdict.weights["net.embed"], verdict.weights["net.layers.0.weight_hh"]) == ([320, 8], [8, 8])


PLAIN = """\
floor = setting("floor", 1.0);
print("floor", floor);
fn forward(tokens) {
    x = embedding(param("embed", [V, H], std = 1), tokens);
    print("x is", x, "of", ctx_len);
    x = log(relu(x) + floor);
    return matmul(x, param("head", [H, V]));
}
"""
TALKATIVE = """\
import ctypes
from uzaleat import ops
print("imported \\x1b[2J\\u043a")
def model_init(vocab_size):
    global V
    V = vocab_size
    ctypes.CDLL(None).puts(b"from C")
def model_forward(tokens):
    print("traced")
    return ops.embedding(ops.param("table", [V, V], lr=30), tokens)
"""


def test_it_takes_settings_and_sizes(here, script):
    write(here, PLAIN)
    flags = "--set", "floor=2", "--hidden", 24, "--vocab", 50, "--context", 3, "--json"
    verdict = json.loads(script("check", "mine.gutr", *flags).stdout)
    assert verdict["printed"] == ["floor 2.0", "x is tensor [tokens, 24] of 3"]
    assert verdict["weights"] == {"embed": [50, 24], "head": [24, 50]}


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("mine.gutr", {"settings": {"flor": 1}}, "mine has no setting 'flor'; it has floor"),
        ("mine.gutr", {"layers": 3}, "--layers would do nothing"),
        ("adamw", {"settings": {"beta1": 0.5}}, "--set is for a model, and adamw has none"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(here, target, options, message):
    write(here, PLAIN)
    (failure,) = (one for one in uzaleat.check(target, **options).findings if one.ok is False)
    assert message in failure.detail


def test_a_loss_that_is_not_finite_is_told_once_with_its_op_and_line(here, script):
    write(here, PLAIN)
    output = script("check", "mine.gutr", "--set", "floor=0", status=1).stdout
    assert output.count("FAILED") == output.count("is not finite at step 1") == 1
    assert re.search(r"mine\.gutr:6:9: .*log", output)


def test_what_python_and_c_print_is_shown_once_and_as_text(here, script):
    (here / "talkative.py").write_text(TALKATIVE)
    printed = ["imported \x1b[2J\u043a", "from C", "traced"]
    assert json.loads(script("check", "talkative.py", "--json").stdout)["printed"] == printed
    output = script("check", "talkative.py").stdout
    assert "\x1b" not in output and "[2J\u043a\nfrom C\ntraced\n\ntable" in output


def test_the_bytes_of_a_forward_pass_with_a_rule_include_its_weights(here, script):
    (here / "mine.gutr").write_text("""
        fn forward(tokens) { return embedding(param("table", [V, V]), tokens); }
        fn train_step(input, target, lr) {
            [w, loss] = [param("table", [V, V]), mean(cross_entropy(forward(input), target))];
            assign(w, w - 10 * grad(loss, w));
            return loss;
        }
    """)
    (size,) = re.findall(r"loads its ([\d,]+) bytes", script("check", "mine.gutr").stdout)
    assert int(size.replace(",", "")) == pytest.approx(4 * 320 * 320, abs=100)
