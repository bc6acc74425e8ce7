"""The pydantic types of the recipe's options. They accept values as people type them in flags and YAML."""

import csv
import io
import re
from collections.abc import Mapping
from datetime import timedelta
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, model_validator

from treadle import files
from treadle.errors import did_you_mean, join_or

MODEL_NAMES = (
    "toy_model",
    "toy_model_bn",
    "small_cnn",
    *(f"resnet{depth}" for depth in (18, 34, 50)),
    *(f"cifar_resnet{depth}" for depth in (8, 20, 32, 44, 56)),
)
MODEL_FILES = (".keras", ".onnx")
HUB_PREFIXES = ("timm/", "hf-hub:")
NO_WEIGHTS = "none"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\S+)?")
_WEIGHT_FILES = (*MODEL_FILES, ".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".h5")
_SECONDS = {"h": 3600, "m": 60, "s": 1}


def one_of(*choices: str, **synonyms: str) -> BeforeValidator:
    """Accept one of `choices` in any letter case, even where YAML has read `32.32` as a float or `off` as False."""

    def check(value: object) -> str:
        if isinstance(value, bool):
            value = "on" if value else "off"
        word = str(value).strip().lower().replace("-", "_") if isinstance(value, (str, int, float)) else ""
        for choice in choices:
            if choice.lower().replace("-", "_") == synonyms.get(word, word).replace("-", "_"):
                return choice
        raise ValueError(f"use {join_or(choices)}")

    return BeforeValidator(check)


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("use a number")
    return value


def _ratio(value: object) -> object:
    if isinstance(value, str) and "/" in value:
        try:
            return float(Fraction(value.replace(" ", "")))
        except (ValueError, ZeroDivisionError, OverflowError):
            raise ValueError("use a number, or a fraction such as 1/3") from None
    return _not_bool(value)


def _text(value: object) -> object:
    if value == "":
        raise ValueError("it is empty")
    if isinstance(value, float):  # Its text is lost: YAML has read 2024.10 as 2024.1.
        raise ValueError("put it in quotes, or YAML reads it as a number")
    return str(value) if isinstance(value, Path) or type(value) is int else value


def _as_list(value: object) -> object:
    """Return a list, splitting any strings at commas, spaces and brackets."""
    items = value if isinstance(value, (list, tuple)) else [] if value is None else [value]
    return [word for item in items for word in (re.findall(r"[^\s,\[\]]+", item) if isinstance(item, str) else [item])]


def join_columns(value: object) -> object:
    """Write a list of column names as one row of CSV, which is how the flag takes them."""
    if not isinstance(value, (list, tuple)):
        return value
    csv.writer(row := io.StringIO(), lineterminator="").writerow(value)
    return row.getvalue()


def split_columns(text: str | None) -> tuple[str, ...]:
    return tuple(name.strip() for row in csv.reader((text or "").splitlines(), skipinitialspace=True) for name in row)


def _pattern(value: str) -> str:
    try:
        re.compile(value)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it must be a regular expression, but has an error: {error}") from None
    return value


def _from_yaml(text: str, *, as_strings: bool = False) -> object:
    from treadle.vision.options import yaml_text  # `predict` has no use for PyYAML, which is slow to import.

    return yaml_text.parse(text, as_strings=as_strings)


def _mapping(value: object) -> Mapping[Any, Any]:
    value = _from_yaml(value) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise ValueError("use a mapping, such as '{name: value}'")
    return value


def _class_weights(value: object) -> object:
    """Parse a method's name, a mapping, or `name=weight,name=weight`. Class names stay as typed, even `no` or `1.0`."""
    if isinstance(value, str):
        if (word := value.strip().lower()) in ("auto", "balanced", "none"):
            return word
        pairs = (pair.rpartition("=") for pair in value.split(",") if pair.strip())
        are_pairs = "=" in value and "{" not in value
        value = {name: weight for name, _, weight in pairs} if are_pairs else _from_yaml(value, as_strings=True)
    if not (isinstance(value, Mapping) and value):
        raise ValueError("use auto, balanced, none, or weights by class name, such as 'hat=3,cap=2'")
    if any(isinstance(name, (bool, float)) for name in value):
        raise ValueError("put the class names in quotes")
    weights = {str(name).strip(): float(str(weight)) for name, weight in value.items()}
    if not all(1e-6 <= weight <= 1e6 for weight in weights.values()):
        raise ValueError("use weights from 1e-6 to 1e6")
    return weights


def _model(value: str) -> str:
    """Check --model-name. File paths are made absolute, so that a run resumes and predicts from any folder."""
    if (name := value.strip().lower().replace("-", "_")) in MODEL_NAMES:
        return name
    if value.lower().endswith(MODEL_FILES):
        return str(files.absolute(Path(value).parent) / Path(value).name)
    if value.startswith(HUB_PREFIXES) and ".py:" not in value:
        raise ValueError("a model on the Hub goes in --weights")
    module, _, function = value.rpartition(":")
    if not (module and all(map(str.isidentifier, function.split(".")))):
        raise ValueError(
            f"use {', '.join(MODEL_NAMES)}, a .keras or .onnx file, or module:function{did_you_mean(name, MODEL_NAMES)}"
        )
    path = files.absolute(module if module.endswith(".py") else f"{module}.py")
    return f"{path}:{function}" if module.endswith(".py") or path.is_file() else value


def _weights(value: str) -> str:
    """Return `none`, a Hugging Face Hub name, or an absolute path. `a/b` is a path if the folder `a` exists."""
    # A file's own symlink is not resolved: in the Hugging Face cache it points to a blob with no suffix.
    path = files.absolute(Path(value).parent) / Path(value).name if Path(value).suffix else files.absolute(value)
    if value.strip().lower() == NO_WEIGHTS:
        return NO_WEIGHTS
    name = value.strip().removeprefix("https://huggingface.co/").rstrip("/")
    is_hub_name = _HUB_NAME.fullmatch(name) and not (Path(name).parent.exists() or name.lower().endswith(_WEIGHT_FILES))
    return name if (is_hub_name or name.startswith(HUB_PREFIXES)) and not path.exists() else str(path)


def on_hub(weights: str) -> bool:
    return not Path(weights).is_absolute()


def _seconds(value: object) -> object:
    """Parse a duration such as `90s`, `10 min`, `1.5h` or `1h30m`."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    part = r"\s*(\d+(?:\.\d+)?)\s*(h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)\s*"
    if not (isinstance(value, str) and re.fullmatch(f"(?:{part}){{1,3}}", value.lower())):
        raise ValueError("use a number and its unit, such as 90s, 10m or 2h")
    return sum(float(number) * _SECONDS[unit[0]] for number, unit in re.findall(part, value.lower()))


Integer = Annotated[int, BeforeValidator(_not_bool)]
Count = Annotated[Integer, Field(ge=1, le=10**9)]
NonNegativeInt = Annotated[Integer, Field(ge=0, le=10**12)]
Number = Annotated[float, BeforeValidator(_not_bool), Field(ge=-1e30, le=1e30)]
NonNegative = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
BelowOne = Annotated[NonNegative, Field(lt=1)]  # In [0, 1).
PositiveFraction = Annotated[Positive, Field(le=1)]  # In (0, 1].
Ratio = Annotated[float, Field(ge=0, le=1e9), BeforeValidator(_ratio)]  # A number, or a fraction like 1/3.
Text = Annotated[str, BeforeValidator(_text)]
FullPath = Annotated[Path, BeforeValidator(_text), AfterValidator(files.absolute)]
ModelName = Annotated[Text, AfterValidator(_model)]
Weights = Annotated[Text, AfterValidator(_weights)]
Duration = Annotated[
    float, Field(ge=1, le=1e9), BeforeValidator(_seconds), PlainSerializer(lambda seconds: f"{seconds:.15g}s")
]
AsList = BeforeValidator(_as_list)
Pattern = Annotated[Text, AfterValidator(_pattern)]
Columns = Annotated[Text, BeforeValidator(join_columns)]
ClassWeights = Annotated[str | dict[str, float], BeforeValidator(_class_weights)]
_Scalar = bool | int | float | str | None
Arguments = Annotated[dict[str, _Scalar | list[_Scalar]], BeforeValidator(_mapping)]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class _Params(Options):
    """Base of the options whose value is a mapping, as in `--optimizer-params '{momentum: 0.9}'`."""

    model_config = ConfigDict(defer_build=True)  # `predict` starts sooner.

    @model_validator(mode="before")
    @classmethod
    def _normalise_keys(cls, value: Any) -> Any:
        value = {str(key).strip().lower().replace("-", "_"): item for key, item in _mapping(value).items()}
        if unknown := value.keys() - cls.model_fields.keys():
            raise ValueError(f"{min(unknown)!r} is unknown; use {join_or(cls.model_fields)}")
        return value

    def stated(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


class NormLayer(_Params):
    name: Annotated[str, one_of("custom_batch_norm", "batch_norm", "group_norm")] = "custom_batch_norm"
    momentum: BelowOne = 0.97
    """`batch_norm` defaults to Keras's 0.99. Graphcore ignores a momentum given for `batch_norm`; treadle uses it."""
    num_groups: Count | None = None
    channels_per_group: Count | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name == "batch_norm" and "momentum" not in self.model_fields_set:
            object.__setattr__(self, "momentum", 0.99)
        if bool(self.num_groups) + bool(self.channels_per_group) != (self.name == "group_norm"):
            raise ValueError("group_norm takes one of num_groups and channels_per_group, and a batch norm neither")
        return self


class OptimizerParams(_Params):
    momentum: BelowOne | None = None
    epsilon: NonNegative | None = None
    weight_decay: NonNegative | None = None
    eeta: Positive | None = None
    base_decay_exponent: Annotated[Number, Field(lt=0)] | None = None
    beta_1: BelowOne | None = None
    beta_2: BelowOne | None = None


class ScheduleParams(_Params):
    initial_learning_rate: NonNegative | None = None
    epochs_to_total_decay: Positive | None = None
    end_learning_rate_ratio: NonNegative | None = None
    power: Positive | None = None
    boundaries: Annotated[tuple[NonNegative, ...], AsList] | None = None
    values: Annotated[tuple[NonNegative, ...], AsList] | None = None


class WarmupParams(_Params):
    warmup_mode: Annotated[str, one_of("shift", "mask")] = "shift"
    warmup_epochs: NonNegative | None = None
