"""PopART's optimizer classes, which only hold settings. Their update formulas are in rules.py."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from popart.enums import AdamMode, AdaptiveMode, DataType, SGDAccumulatorAndMomentum, WeightDecayMode
from popart.errors import popart_exception, require
from treadle.errors import did_you_mean


class OptimizerValue:
    def __init__(self, val: Any = 0.0, isConst: bool = True) -> None:
        value, self._const = (val[0], bool(val[1])) if isinstance(val, (tuple, list)) else (val, isConst)
        self._value = float(value)

    def val(self) -> float:
        return self._value

    def isConst(self) -> bool:
        return self._const


class OptimizerValueMap(NamedTuple):
    default: OptimizerValue
    specific: dict[str, OptimizerValue]

    def getDefault(self) -> OptimizerValue:
        return self.default

    def get(self, id: str) -> OptimizerValue:
        return self.specific.get(id, self.default)


class ClipNormSettings:
    def __init__(self, weightIds: Iterable[str] | None, maxNorm: float) -> None:
        if not maxNorm > 0:
            raise popart_exception(f"maxNorm must be above 0, not {maxNorm}")
        self.weightIds = None if weightIds is None else list(weightIds)
        self.maxNorm = float(maxNorm)

    @staticmethod
    def clipWeights(weightIds: Iterable[str], maxNorm: float) -> "ClipNormSettings":
        return ClipNormSettings(weightIds, maxNorm)

    @staticmethod
    def clipAllWeights(maxNorm: float) -> "ClipNormSettings":
        return ClipNormSettings(None, maxNorm)


class Optimizer:
    """Takes `{key: (value, isConst)}`, with keys such as "defaultLearningRate", "nesterov" and "lossScaling"."""

    DEFAULTS: ClassVar[dict[str, float]]

    def __init__(
        self, values: Mapping[str, Any] | None, clip_norm_settings: Iterable[ClipNormSettings], **options: Any
    ) -> None:
        keys = {key if key == "nesterov" else f"default{key[0].upper()}{key[1:]}": key for key in self.DEFAULTS}
        parsed = self._parse(values or {}, keys | {"lossScaling": "lossScaling"})
        self.values = {
            key: OptimizerValueMap(parsed.get(key, OptimizerValue(value)), {}) for key, value in self.DEFAULTS.items()
        }
        self._loss_scaling = parsed.get("lossScaling", OptimizerValue(1))
        self.clip_norm_settings = list(clip_norm_settings)
        self.options = options
        for key in options.keys() & {"accl1_type", "accl2_type", "accl3_type"}:
            require(key, options[key], DataType)

    def insertSpecific(self, weight: str, optimizerValues: Mapping[str, Any]) -> None:
        """Override hyperparameters for one weight. Any that are left out take the optimizer's default."""
        parsed = self._parse(optimizerValues, {key: key for key in self.DEFAULTS})
        for key, values in self.values.items():
            values.specific[weight] = parsed.get(key, values.default)

    def lossScaling(self) -> OptimizerValue:
        return self._loss_scaling

    def getLossScalingVal(self) -> float:
        return self._loss_scaling.val()

    def __getattr__(self, name: str) -> Any:
        """Provide the getters `learningRates()`, `momentums()` and so on."""
        key = name.removesuffix("s")
        if key == name or key not in self.DEFAULTS:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return lambda: self.values[key]

    def fixed_settings(self) -> dict[str, object]:
        """Return the settings that `updateOptimizerFromHost` must not change."""
        values = {"lossScaling": self._loss_scaling}
        for key, (default, specific) in self.values.items():
            values[f"default {key}"] = default
            values |= {f"{key} of {weight!r}": value for weight, value in specific.items()}
        return {
            "class": "SGD" if isinstance(self, SGD) else type(self).__name__,
            **{key: f"the constant {value.val()}" if value.isConst() else "variable" for key, value in values.items()},
            **{key: getattr(option, "name", option) for key, option in self.options.items()},
            "clip_norm_settings": [(group.weightIds, group.maxNorm) for group in self.clip_norm_settings],
        }

    def _parse(self, values: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, OptimizerValue]:
        parsed = {}
        for name, raw in values.items():
            if name not in keys:
                raise popart_exception(f"{type(self).__name__} has no value {name!r}{did_you_mean(name, keys)}")
            key = keys[name]
            value = parsed[key] = raw if isinstance(raw, OptimizerValue) else OptimizerValue(raw)
            positive = key in ("lossScaling", "velocityScaling") or (key == "learningRate" and value.isConst())
            if not (value.val() > 0 if positive else value.val() >= 0):
                raise popart_exception(f"{name} must be {'above 0' if positive else '0 or more'}, not {value.val()}")
        return parsed


class SGD(Optimizer):
    DEFAULTS: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0,
        "momentum": 0,
        "dampening": 0,
        "velocityScaling": 1,
        "nesterov": 0,
    }

    def __init__(
        self,
        dict: Mapping[str, Any] | None = None,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        accumulatorAndMomentum: Any = SGDAccumulatorAndMomentum.Combined,
        accumType: Any = DataType.UNDEFINED,
        accl1Type: Any = DataType.UNDEFINED,
        debugContext: str = "",
    ) -> None:
        require("accumulatorAndMomentum", accumulatorAndMomentum, SGDAccumulatorAndMomentum)
        super().__init__(dict, clip_norm_settings, mode=accumulatorAndMomentum, accl1_type=accl1Type)


class ConstSGD(SGD):
    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0,
        loss_scaling: float = 1,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
    ) -> None:
        values = {"defaultLearningRate": learning_rate, "defaultWeightDecay": weight_decay, "lossScaling": loss_scaling}
        super().__init__(values, clip_norm_settings)


class Adam(Optimizer):
    DEFAULTS: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
        "maxWeightNorm": 10,
    }

    def __init__(
        self,
        values: Mapping[str, Any] | None = None,
        mode: Any = AdamMode.Adam,
        weight_decay_mode: Any = WeightDecayMode.Decay,
        accum_type: Any = DataType.UNDEFINED,
        accl1_type: Any = DataType.FLOAT,
        accl2_type: Any = DataType.FLOAT,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
        debugContext: str = "",
    ) -> None:
        require("mode", mode, AdamMode)
        require("weight_decay_mode", weight_decay_mode, WeightDecayMode)
        modes = {"mode": mode, "weight_decay_mode": weight_decay_mode, "scaled": scaled_optimizer_state}
        super().__init__(values, clip_norm_settings, **modes, accl1_type=accl1_type, accl2_type=accl2_type)


class Adaptive(Optimizer):
    DEFAULTS: ClassVar = {"learningRate": 0.01, "weightDecay": 0, "alpha": 0.99, "momentum": 0, "eps": 1e-6}

    def __init__(
        self,
        values: Mapping[str, Any] | None = None,
        mode: Any = AdaptiveMode.RMSProp,
        weight_decay_mode: Any = WeightDecayMode.Decay,
        accum_type: Any = DataType.UNDEFINED,
        accl1_type: Any = DataType.FLOAT,
        accl2_type: Any = DataType.FLOAT,
        accl3_type: Any = DataType.FLOAT,
        rmsprop_tf_variant: bool = False,
        debugContext: str = "",
    ) -> None:
        require("mode", mode, AdaptiveMode)
        require("weight_decay_mode", weight_decay_mode, WeightDecayMode)
        if rmsprop_tf_variant and mode not in (AdaptiveMode.RMSProp, AdaptiveMode.CenteredRMSProp):
            raise popart_exception(f"rmsprop_tf_variant needs the mode RMSProp or CenteredRMSProp, not {mode.name}")
        modes = {"mode": mode, "weight_decay_mode": weight_decay_mode, "tf_variant": rmsprop_tf_variant}
        super().__init__(values, (), **modes, accl1_type=accl1_type, accl2_type=accl2_type, accl3_type=accl3_type)
