"""What RWKV's checkpoints have of their own: single files with no config, and a vocabulary that may be elsewhere."""

import importlib.util
import itertools
import re
from pathlib import Path

from uzaleat.errors import UzaleatError
from uzaleat.interop.config import Config
from uzaleat.interop.families import rwkv7
from uzaleat.interop.family import Family
from uzaleat.interop.hf.repository import SINGLE_ENDINGS, Repository
from uzaleat.interop.hf.tokenizer_files import read_template
from uzaleat.interop.hf.weight_files import WeightFile
from uzaleat.monitor import Monitor
from uzaleat.tokenizer import Tokenizer, world

WORLD_ROWS = range(65530, 65537)  # of the embedding: its tokens, which published models pad to 65,536
CONTEXT = 4096  # if the file's name does not say what it learned with
MAX_LISTED = 30
OTHER_KINDS = {  # by a part of a tensor's name
    "time_maa": "RWKV-6",
    "time_mix_w1": "RWKV-6",
    "time_mix_k": "RWKV-4 or RWKV-5",
    "s_emb": "RWKV-7 with DeepEmbed",
    "time_state": "a tuned state",
}


def offer_single_files(repository: Repository) -> None:
    """Refuses a repository that has such files with a list of them."""
    if names := sorted(name for name in repository.names() if name.endswith(SINGLE_ENDINGS)):
        listed = [repository.title_of(name) for name in names[:MAX_LISTED]]
        listed += [f"and {len(names) - MAX_LISTED:,} more"] * (len(names) > MAX_LISTED)
        raise UzaleatError(
            f"{repository.title} has no config.json that names a model. If it holds RWKV-7, name one of its files:\n  "
            + "\n  ".join(listed)
        )


def single_file_config(repository: Repository) -> tuple[Family, Config]:
    """The layout of a .pth or .st, and the config that fla would have for its shapes."""
    if not (path := repository.file(repository.single or "")):
        raise repository.lacks("such file", "name the repository alone for a list of those that it has")
    file = WeightFile(path, repository.title)
    for part, kind in OTHER_KINDS.items():
        if found := next((name for name in file.entries if part in name), None):
            raise UzaleatError(
                f"{file.title} holds {kind} ({found:.100}), and only plain RWKV-7 opens as a single file"
            )

    def matrix(name: str) -> tuple[int, ...]:
        if name not in file.entries or len(file.shape(name)) != 2:
            raise UzaleatError(
                f"{file.title} is no checkpoint of RWKV-7, since it has no matrix {name}; for any other model, name a "
                "folder with its config.json"
            )
        return file.shape(name)

    (vocab, hidden), (_, width) = matrix("emb.weight"), matrix("blocks.0.att.r_k")
    layers = next(layer for layer in itertools.count(1) if f"blocks.{layer}.ln1.weight" not in file.entries)
    rows, columns = matrix("blocks.0.att.w1")
    is_turned = file.title.endswith(".st") if rows == columns else columns == hidden
    ranks = {key: f"blocks.{layers - 1}.att.{part}1" for part, key in rwkv7.RANKS.items() if layers > 1 or part != "v"}
    learned_with = re.search(r"ctx([1-9]\d{0,5})(k?)(?!\d)", Path(file.title).name)
    values = {
        "model_type": "rwkv7",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "vocab_size": vocab,
        "max_position_embeddings": int(learned_with[1]) * (1024 if learned_with[2] else 1) if learned_with else CONTEXT,
        "head_dim": width,
        "intermediate_size": matrix("blocks.0.ffn.key.weight")[0],
        "eos_token_id": 0,
        **{key: matrix(name)[not is_turned] for key, name in ranks.items()},
    }
    return rwkv7.AI00 if is_turned else rwkv7.PTH, Config(values, file.title)


def with_blends_apart(files: dict[str, WeightFile]) -> dict[str, WeightFile]:
    """Old versions of fla stack a layer's six blends in one tensor."""
    for name in [name for name in files if name.endswith(".attn.x_x")]:
        file, rows = files.pop(name), [name[:-1] + part for part in rwkv7.BLENDS]
        file.unstack(name, rows)
        files |= dict.fromkeys(rows, file)
    return files


def _packaged_vocabulary() -> Path | None:
    """That of the package `rwkv`, which is not imported."""
    package = importlib.util.find_spec("rwkv")
    paths = (Path(folder, world.FILE_NAME) for folder in (package and package.submodule_search_locations) or [])
    return next((path for path in paths if path.is_file()), None)


def _vocabulary(repository: Repository, vocab: int) -> Path | None:
    """None if a tokenizer.json serves. Beside a single file, either may well be another model's."""
    is_world = vocab in WORLD_ROWS
    if repository.single and not is_world and repository.has("tokenizer.json"):
        return None
    if path := repository.file(world.FILE_NAME):
        return path
    if not repository.single and repository.has("tokenizer.json"):
        return None
    if not is_world:
        raise UzaleatError(
            f"{repository.title} has {vocab:,} tokens, so its vocabulary is not the World's; put its tokenizer.json "
            "beside it"
        )
    if not (path := _packaged_vocabulary()):
        raise UzaleatError(
            f"{repository.title} needs RWKV's World vocabulary; `pip install rwkv` brings it, or else put "
            f"{world.FILE_NAME} beside the weights"
        )
    return path


def world_tokenizer(repository: Repository, config: Config, vocab: int, monitor: Monitor) -> Tokenizer | None:
    """None if the model has another. The ids of end tokens in a config are not read, since published ones are wrong."""
    if config.values.get("model_type") != "rwkv7" or not (path := _vocabulary(repository, vocab)):
        return None
    if (tokenizer := Tokenizer.from_file(path)).vocab_size > vocab:
        raise UzaleatError(
            f"{path} has {tokenizer.vocab_size:,} tokens, and the model {repository.title} only {vocab:,}"
        )
    if repository.single:
        return tokenizer
    options = repository.config("tokenizer_config.json")
    added = options.section("added_tokens_decoder")
    for index in added.values.keys() - {"0"}:
        added.section(index).expect("content", "\n\n")  # which is the ordinary token for a blank line
    # The published templates keep blank lines within a turn, and some leave half a tag open for an answer to learn.
    if (template := read_template(repository, options)) and "'User: '" not in template:
        try:
            return tokenizer.with_template(template, {})
        except UzaleatError as error:
            monitor.warning(f"{repository.title} will chat in RWKV's usual format, and not in its own. {error}")
    return tokenizer
