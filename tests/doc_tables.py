"""Generates the docs' tables from the registries in the source. `python -m tests.doc_tables` rewrites them."""

import functools
import json
import re
import subprocess
import sys
from pathlib import Path

import onnx

from popart import attributes, graphcore, options
from treadle.ipu.hints import CONFIG_HINTS, KEYWORD_HINTS
from treadle.keras.lowerings import LOWERINGS
from treadle.onnx.registry import OPERATORS
from treadle.vision.options import config
from treadle.vision.options.recipe import GRAPHCORE, GROUPS, HINTS, OPTIONS, Recipe, in_group, spellings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def flag_table(group):
    set_by_recipes = {name for recipe in config.BUILT_IN for name in config.read(recipe)} - {"dataset"}
    set_by_recipes.add("class-weights")

    def row(name):
        field = OPTIONS[name]
        default = "" if field.default in (None, (), {}) else f"`{str(field.default).lower()}`"
        meaning = re.sub(r"\{.*?\}", r"`\g<0>`", field.description)
        return "`" + "`, `".join(spellings(name)) + "`", "by recipe" if name in set_by_recipes else default, meaning

    return table(["Flag", "Default", "Meaning"], map(row, in_group(group)))


def flags():
    return "\n\n".join(f"## {group.capitalize()}\n\n{flag_table(group)}" for group in GROUPS if group != GRAPHCORE)


def graphcore_flags():
    return flag_table(GRAPHCORE)


def flag_hints():
    return code_list(f"--{name}" for name in in_group(HINTS)) + "."


def recipes():
    def row(name, path):
        recipe = Recipe.from_options(config.read(name))
        batch = recipe.global_batch_size or recipe.micro_batch_size
        rate = recipe.learning_rate or recipe.lr_schedule_params.initial_learning_rate * batch
        purpose, measured = (line.removeprefix("# ") for line in path.read_text().splitlines()[:2])
        figures = (
            recipe.model_name or (recipe.weights or "").partition("@")[0],
            recipe.num_epochs,
            batch,
            f"{recipe.optimizer}, {rate:.3g}",
        )
        return f"`{name}`", purpose, *figures, {"Measured.": "yes", "Not measured.": "no"}[measured]

    header = [
        "Recipe",
        "For",
        "Model",
        "Epochs",
        "Batch",
        "Optimizer, peak rate",
        "[Measured](performance.md#accuracy)",
    ]
    return table(header, [row(*recipe) for recipe in config.BUILT_IN.items()])


def lowerings():
    return ", ".join(sorted(f"`{layer.__name__}`" for layer in LOWERINGS)) + "."


def hints():
    places = {f"IPUConfig.{section}".rstrip("."): fields for section, fields in CONFIG_HINTS.items()} | KEYWORD_HINTS
    places["ModelFactory.configure_model"] = ("available_memory_proportion", "optimizer_state_offloading")
    rows = [(f"`{place}`", ", ".join(f"`{name}`" for name in names)) for place, names in places.items()]
    return table(["In", "Hints"], rows)


def operators():
    families = {}
    for (domain, name), versions in sorted(OPERATORS.items()):
        if not domain:
            families.setdefault(versions[-1].family.capitalize(), []).append(
                name + "†" * (not versions[-1].differentiable)
            )
    rows = [(family, ", ".join(names)) for family, names in sorted(families.items())]
    others = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain} - {"Constant"})
    others = [onnx.defs.get_schema(name) for name in others if ("", name) not in OPERATORS]
    defined = [schema.name for schema in others if schema.has_function or schema.has_context_dependent_function]
    rows.append(("Expanded from ONNX's definition", ", ".join(defined)))
    rows.append(("**Not supported**", ", ".join(schema.name for schema in others if schema.name not in defined)))
    return table(["Family", "Operators"], rows)


def code_list(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def popart_names():
    effective = code_list(options.BEHAVIOUR.keys() - {"enableDistributedReplicatedGraphs"})
    return table(["In", "Names"], [("`aiGraphcore`", code_list(graphcore.SIGNATURES)), ("`SessionOptions`", effective)])


def popart_hints():
    places = {"SessionOptions": options.HINTS, "Builder": attributes.HINTS, "multiconv": graphcore.MULTICONV_HINTS}
    return table(["In", "Hints"], [(f"`{place}`", code_list(names)) for place, names in places.items()])


@functools.cache
def compat_registries():
    """Return the emulated TensorFlow names and hints. A subprocess reads them, since the emulation patches Keras."""
    script = """
import json
from treadle.compat import importing, names
importing.install()
import tensorflow as tf
methods = [f"tensorflow.data.Dataset.{name}" for name in vars(tf.data.Dataset) if name[0] != "_"]
first = {id(value): name for name, value in reversed(names.NAMES.items()) if callable(value)}
own = [name for name, value in names.NAMES.items() if first.get(id(value), name) == name or ".Popnn" in name]
print(json.dumps([own + methods, names.HINTS]))
"""
    return json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)


def tensorflow_names():
    modules = {}
    for module, _, name in (name.rpartition(".") for name in compat_registries()[0]):
        if not module.startswith(("keras.", "tensorflow.python.ipu.keras")) or ".ipu" in module[:9]:
            modules.setdefault(re.sub(r"^tensorflow\b", "tf", module), []).append(name.replace("__", r"\_\_"))
    return table(["In", "Names"], [(f"`{module}`", ", ".join(sorted(modules[module]))) for module in sorted(modules)])


def tensorflow_hints():
    places = sorted(compat_registries()[1].items())
    return table(["In", "Hints"], [(f"`{place}`", code_list(names)) for place, names in places])


def with_current_tables(text):
    generators = [flags, graphcore_flags, flag_hints, recipes, lowerings, hints, operators, popart_names, popart_hints]
    generators = {make.__name__: make for make in (*generators, tensorflow_names, tensorflow_hints)}
    return re.sub(
        r"(<!-- table: (\w+) -->\n).*?(?=<!-- end -->)", lambda m: f"{m[1]}{generators[m[2]]()}\n", text, flags=re.S
    )


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_current_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
