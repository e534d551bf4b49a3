// Reads a list of texts, and prints for each the [start, end, scopes] of its tokens, as VS Code's engine finds them.
const fs = require("fs");
const oniguruma = require("vscode-oniguruma");
const textmate = require("vscode-textmate");

async function main(file) {
  await oniguruma.loadWASM(fs.readFileSync(require.resolve("vscode-oniguruma/release/onig.wasm")));
  const registry = new textmate.Registry({
    onigLib: Promise.resolve(oniguruma),
    loadGrammar: async () => textmate.parseRawGrammar(fs.readFileSync(file, "utf8"), file),
  });
  const grammar = await registry.loadGrammar("source.gutr");

  function tokensOf(text) {
    let [state, offset] = [textmate.INITIAL, 0];
    return text.split("\n").flatMap((line) => {
      const [{ tokens, ruleStack }, start] = [grammar.tokenizeLine(line, state), offset];
      const place = (index) => start + [...line.slice(0, index)].length; // in characters, as Python counts
      [state, offset] = [ruleStack, place(line.length) + 1];
      return tokens.map((token) => [place(token.startIndex), place(token.endIndex), token.scopes.slice(1)]);
    });
  }

  console.log(JSON.stringify(JSON.parse(fs.readFileSync(0, "utf8")).map(tokensOf)));
}

main(process.argv[2]);
