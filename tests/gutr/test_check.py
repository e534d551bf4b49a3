"""`uzaleat check` on GUTR files, with no data."""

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
