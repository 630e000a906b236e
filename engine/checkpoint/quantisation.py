"""What a config says of how its weights are quantised. A scheme that cannot be read is known by name."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ...kernels.layouts import GROUP_MULTIPLE
from ..errors import Unsupported, brief
from .checkpoint import QUANTISATION_FILES, Checkpoint
from .config import Config
from .schemes import COMPRESSED_NVFP4, GGUF_SCHEMES, MODELOPT_NVFP4, MXFP4_SCHEME, Scheme
from .sources.source import read_config

_READABLE = (
    "snugllm reads GGUF, compressed-tensors (4- and 8-bit integers, FP8, FP4), GPTQ (4 and 8 bits), "
    "AWQ (4 bits, GEMM), AutoRound (4 and 8 bits), FP8 (e4m3) and ModelOpt's NVFP4. "
    "Use one of those, or the 16-bit original with --quantization int8 or int4."
)
# Configs name the text model's modules from wherever it sits in a vision model.
_NESTING = re.compile(r"^(model\.)?(?:language_model\.)+(model\.)?")
_EVERY_MATRIX = "Linear"
# AutoRound's names for GPTQ's two versions, and for AWQ.
_AUTO_ROUND_FORMATS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
}
# The modules that it matches get a scheme, the name of one that cannot be read, or None to stay unquantised.
_Rule = tuple[re.Pattern[str], Scheme | str | None]


class _Unreadable(Exception):
    pass


@dataclass(frozen=True)
class Quantisation:
    method: str
    rules: tuple[_Rule, ...]  # the first that matches a module applies
    ignored: tuple["re.Pattern[str]", ...] = ()
    unreadable: str = ""  # what our engine cannot read; then there may be no rules
    bits: int = 4  # of a packed code
    dynamic: tuple[_Rule, ...] = ()  # exceptions, among the modules that `rules` quantise

    def refusal(self, owner: str) -> Unsupported:
        return Unsupported(
            f"{owner} is quantised with {self.unreadable}, which snugllm cannot read.", _READABLE
        )

    def stated(self, module: str) -> Scheme | None:
        """For when there are no headers to look at."""
        scheme = self._stated(module)
        return scheme if isinstance(scheme, Scheme) else None

    def _stated(self, module: str) -> Scheme | str | None:
        if any(_matches(pattern, module) for pattern in self.ignored):
            return None
        usual = next((scheme for pattern, scheme in self.rules if _matches(pattern, module)), None)
        return usual and next((own for pattern, own in self.dynamic if _matches(pattern, module)), usual)

    def applied_to(self, modules: Iterable[str]) -> "Quantisation":
        """Unreadable if a rule that cannot be read applies to one of these."""
        if any(isinstance(own, str) for _, own in (*self.rules, *self.dynamic)):
            for module in modules:
                if isinstance(own := self._stated(module), str):
                    return replace(self, unreadable=f"{own} for {module}")
        return self

    @property
    def schemes(self) -> list[Scheme]:
        every = (scheme for _, scheme in (*self.rules, *self.dynamic))
        return list(dict.fromkeys(scheme for scheme in every if isinstance(scheme, Scheme)))

    @property
    def block_scheme(self) -> Scheme | None:
        """A GGUF file's most common type, or the FP4 scheme."""
        return next((scheme for scheme in self.schemes if scheme.packing in ("gguf", "fp4")), None)


def read_quantisation(checkpoint: Checkpoint) -> Quantisation | None:
    config = _section(checkpoint)
    if config is None:
        return None
    method = config.text("quant_method", "an unnamed method").lower().replace("_", "-")
    try:
        if method not in _METHODS:
            raise _Unreadable(method)
        found = _METHODS[method](config)
        if not found.schemes and (unread := [own for _, own in found.rules if isinstance(own, str)]):
            raise _Unreadable(unread[0])
    except _Unreadable as scheme:
        bits = 8 if config.values.get("load_in_8bit") else config.integer("bits", 4, most=32)
        return Quantisation(method, (), unreadable=str(scheme), bits=bits)
    if method == "mxfp4" and checkpoint.config.text("model_type", "") != "gpt_oss":  # which defines the names
        found = replace(found, unreadable="mxfp4")
    return replace(found, bits=min((scheme.bits for scheme in found.schemes), default=8))


def _section(checkpoint: Checkpoint) -> Config | None:
    config, source = checkpoint.config, checkpoint.source
    for owner, key in (
        (config, "quantization_config"),
        (config.section("text_config"), "quantization_config"),
        (config, "compression_config"),
        (config, "quantization"),
    ):
        if owner.values.get(key):
            section = owner.section(key)
            # Some tools do not sign their work.
            signs = (
                ("compressed-tensors", section.has("config_groups")),
                ("modelopt", section.has("quant_algo")),
                ("bitsandbytes", section.has("load_in_4bit") or section.has("load_in_8bit")),
                ("MLX", config.has("quantization")),
            )
            return section.with_defaults(quant_method=next((name for name, found in signs if found), None))
    for file, method in zip(QUANTISATION_FILES, ("gptq", "awq", "modelopt"), strict=True):
        if file in source.files:
            return read_config(source, file).with_defaults(quant_method=method)
    return None


def _plain_name(module: str) -> str:
    plain = _NESTING.sub(lambda nesting: nesting[1] or nesting[2] or "", module)
    return plain.replace("block_sparse_moe", "mlp")


def _matches(pattern: "re.Pattern[str]", module: str) -> bool:
    """A regular expression cannot be rewritten to the plain name, so the module is tried in its places."""
    if "language_model" not in pattern.pattern:
        return bool(pattern.match(module))
    nested = (f"language_model.{module}", module.replace("model.", "model.language_model.", 1))
    return any(map(pattern.match, (module, *nested)))


def _or_its_name(read: Callable[..., Scheme], *arguments: object) -> Scheme | str:
    """For a rule, which does no harm unless it applies to a module that is loaded."""
    try:
        return read(*arguments)
    except _Unreadable as scheme:
        return str(scheme)


def _fragments(config: Config, key: str) -> tuple["re.Pattern[str]", ...]:
    """Modules named by any run of their parts, with `*` for anything."""
    globs = (re.escape(_plain_name(entry)).replace(r"\*", ".*") for entry in config.texts(key))
    return tuple(re.compile(rf"(.*\.)?{glob}(\.|$)") for glob in globs)


def _everywhere(method: str, *schemes: Scheme, ignored: tuple["re.Pattern[str]", ...]) -> Quantisation:
    return Quantisation(method, tuple((re.compile("(?!lm_head)"), scheme) for scheme in schemes), ignored)


def _group(config: Config, key: str, method: str, default: int | None = None) -> int:
    size = max(0, config.integer(key, default, least=-1))
    if size % GROUP_MULTIPLE:
        raise _Unreadable(f"{method} in groups of {size}, which is not a multiple of {GROUP_MULTIPLE}")
    return size


def _block(config: Config, key: str, method: str) -> tuple[int, int]:
    """The group, and the rows."""
    value = config.values.get(key)
    sides = value.split("x") if isinstance(value, str) else value
    if not isinstance(sides, list) or len(sides) != 2 or not all(str(side).isdecimal() for side in sides):
        raise config.complaint(key, "a block's rows and columns")
    return _group(config.overridden(**{key: int(sides[1])}), key, method), int(sides[0])


def _gptq(config: Config) -> Quantisation:
    rules, dynamic = config.section("dynamic"), list[_Rule]()
    for rule in rules.values:
        pattern = _target(config, "dynamic", f"re:{rule[2:] if rule.startswith(('+:', '-:')) else rule}")
        if rule.startswith("-:"):
            dynamic.append((pattern, None))
            continue
        dynamic.append((pattern, _or_its_name(_gptq_scheme, _over(config, rules.section(rule)))))
    modules = re.compile("" if config.boolean("lm_head") else "(?!lm_head)")
    ignored = _fragments(config, "modules_to_not_convert")
    return Quantisation("gptq", ((modules, _gptq_scheme(config)),), ignored, dynamic=tuple(dynamic))


def _over(usual: Config, own: Config) -> Config:
    stated = {key: value for key, value in own.values.items() if value is not None}
    return replace(own, values={**usual.values, **stated})


def _gptq_scheme(config: Config) -> Scheme:
    bits = config.integer("bits")
    layout = config.text("checkpoint_format", config.text("format", "gptq")).lower()
    layout = "marlin" if config.boolean("is_marlin_format") else layout
    if bits not in (4, 8) or layout not in ("gptq", "gptq_v2"):
        raise _Unreadable(f"{bits}-bit GPTQ in the {brief(layout)} format")
    for key in ("adapter", "rotation"):
        if config.values.get(key):
            raise _Unreadable(f"GPTQ with {key!r} set")
    return Scheme(
        "gptq",
        f"int{bits}",
        _group(config, "group_size", "GPTQ", 128),
        has_zeros=not config.boolean("sym", True),
        reordered=config.boolean("desc_act") and not config.boolean("static_groups"),
        zeros_less_one=layout == "gptq",
        scale_dtype="float16",
    )


def _awq(config: Config) -> Quantisation:
    config = config.with_defaults(
        bits=config.values.get("w_bit"), group_size=config.values.get("q_group_size")
    )
    bits, version = config.integer("bits", 4), config.text("version", config.text("format", "gemm")).lower()
    if bits != 4 or version != "gemm" or not config.boolean("zero_point", True):
        raise _Unreadable(
            f"{bits}-bit AWQ in the {brief(version)} format"
            + " with no zeros" * (version == "gemm" and bits == 4)
        )
    scheme = Scheme(
        "awq", "int4", _group(config, "group_size", "AWQ", 128), has_zeros=True, scale_dtype="float16"
    )
    return _everywhere("awq", scheme, ignored=_fragments(config, "modules_to_not_convert"))


def _auto_round(config: Config) -> Quantisation:
    extra, patterns = config.section("extra_config"), dict[Scheme | str | None, list[str]]()
    dynamic = list[_Rule]()
    for name in extra.values:
        own = _over(config, extra.section(name))
        scheme = _or_its_name(_auto_round_scheme, own) if own.integer("bits") < 16 else None
        if re.fullmatch(r"[\w.]+", name):  # there may be one for each expert
            patterns.setdefault(scheme, []).append(name)
        else:
            dynamic.append((_target(config, "extra_config", f"re:{name}"), scheme))
    named = [(_any_of(names), scheme) for scheme, names in patterns.items()]
    modules = re.compile("" if "lm_head" in map(_plain_name, extra.values) else "(?!lm_head)")
    return Quantisation("auto-round", ((modules, _auto_round_scheme(config)),), dynamic=(*named, *dynamic))


def _auto_round_scheme(config: Config) -> Scheme:
    # Older files do not name their format. If they are symmetric, the loader's check of the zeros tells.
    usual = "auto_round:auto_gptq" if config.boolean("sym", True) else "unnamed"
    packing, number = config.text("packing_format", usual), config.text("data_type", "int")
    if packing not in _AUTO_ROUND_FORMATS or not number.startswith("int"):
        raise _Unreadable(f"AutoRound's {brief(number)} in the {brief(packing)} format")
    if config.integer("act_bits", 16) < 16 or config.values.get("rotation_config"):
        raise _Unreadable("AutoRound with quantised or rotated activations")
    if (layout := _AUTO_ROUND_FORMATS[packing]) == "awq":
        return _awq(config).schemes[0]
    return _gptq_scheme(config.overridden(checkpoint_format=layout))


def _any_of(modules: Iterable[str]) -> "re.Pattern[str]":
    return re.compile(rf"({'|'.join(re.escape(_plain_name(module)) for module in modules)})(\.|$)")


_FP8_BY_TENSOR = Scheme("plain", "fp8", block_rows=0, scale_dtype="float32")


def _fp8(config: Config) -> Quantisation:
    if (number := config.text("fmt", "e4m3").lower()) != "e4m3":
        raise _Unreadable(f"FP8 of the type {brief(number)}")
    ignored = _fragments(config, "modules_to_not_convert") + _fragments(config, "ignored_layers")
    if config.has("weight_block_size"):
        scheme = Scheme("plain", "fp8", *_block(config, "weight_block_size", "FP8"))
        return _everywhere("fp8", scheme, ignored=ignored)
    return _everywhere("fp8", _FP8_BY_TENSOR, replace(_FP8_BY_TENSOR, block_rows=1), ignored=ignored)


def _mxfp4(config: Config) -> Quantisation:
    rule = (re.compile(r".*\.experts\."), MXFP4_SCHEME)
    return Quantisation("mxfp4", (rule,), _fragments(config, "modules_to_not_convert"))


def _gguf(config: Config) -> Quantisation:
    """Each tensor's own type gives its scheme. The rule only says which is the most common."""
    if not (scheme := GGUF_SCHEMES.get(config.text("mostly", ""))):
        raise _Unreadable("gguf")
    return Quantisation("gguf", ((re.compile(""), scheme),))


def _modelopt(config: Config) -> Quantisation:
    config = config.section("quantization") if config.has("quantization") else config
    ignored = _fragments(config, "exclude_modules") + _fragments(config, "ignore")
    if config.text("quant_algo").upper() != "MIXED_PRECISION":
        scheme = _modelopt_scheme(config)
        return _everywhere("fp8" if scheme.kind == "fp8" else "modelopt", scheme, ignored=ignored)
    layers, modules = config.section("quantized_layers"), dict[Scheme | str, list[str]]()
    for name in layers.values:
        modules.setdefault(_or_its_name(_modelopt_scheme, layers.section(name)), []).append(name)
    if not modules:
        raise config.complaint("quantized_layers", "the modules that are quantised")
    rules = tuple((_any_of(names), scheme) for scheme, names in modules.items())
    return Quantisation("modelopt", rules, ignored)


def _modelopt_scheme(config: Config) -> Scheme:
    schemes = {"FP8": _FP8_BY_TENSOR, "NVFP4": MODELOPT_NVFP4, "W4A16_NVFP4": MODELOPT_NVFP4}
    if (algorithm := config.text("quant_algo").upper()) not in schemes:
        raise _Unreadable(f"ModelOpt's {algorithm}")
    return schemes[algorithm]


def _compressed_tensors(config: Config) -> Quantisation:
    if (sparse := config.section("sparsity_config").text("format", "dense")) != "dense":
        raise _Unreadable(f"compressed-tensors' {sparse}")
    if any(config.section("transform_config").values.values()):
        raise _Unreadable("compressed-tensors' transforms")
    groups, rules = config.section("config_groups"), []
    for name, entry in groups.values.items():
        if isinstance(entry, list):  # the name of one of that library's presets, and its targets
            group = replace(groups, values={"targets": entry, "weights": _preset(name)})
        else:
            group = groups.section(name)
        if group.has("weights"):
            layout = group.text("format", config.text("format", "dense"))
            scheme = _or_its_name(_compressed_scheme, group.section("weights"), layout)
            rules += [
                (target, _target(group, "targets", target), scheme) for target in group.texts("targets")
            ]
    rules.sort(key=lambda rule: (rule[0] == _EVERY_MATRIX, rule[0].startswith("re:")))
    ignored = tuple(_target(config, "ignore", entry) for entry in config.texts("ignore"))
    return Quantisation("compressed-tensors", tuple(rule[1:] for rule in rules), ignored)


def _preset(name: str) -> dict[str, object]:
    presets: dict[str, dict[str, object]] = {
        **{name: {"strategy": "channel"} for name in ("W8A8", "INT8", "W8A16")},
        "W4A16": {"num_bits": 4, "group_size": 128},
        **{
            f"{name}FP4{end}": {"type": "float", "num_bits": 4}
            for name in ("MX", "NV")
            for end in ("", "A16")
        },
        "FP8": {"type": "float"},
        "FP8_DYNAMIC": {"type": "float", "strategy": "channel"},
    }
    if name.upper() not in presets:
        raise _Unreadable(f"compressed-tensors' preset {brief(name)}")
    return presets[name.upper()]


def _target(config: Config, key: str, entry: str) -> "re.Pattern[str]":
    if not entry.startswith("re:"):
        return re.compile("" if entry == _EVERY_MATRIX else f"{re.escape(_plain_name(entry))}$")
    try:
        return re.compile(entry.removeprefix("re:"))
    except re.error:
        raise config.complaint(key, "names and valid regular expressions") from None


def _compressed_scheme(weights: Config, layout: str) -> Scheme:
    bits, number = weights.integer("num_bits", 8), weights.text("type", "int").lower()
    size = weights.values.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy, symmetric = weights.text("strategy", implied).lower(), weights.boolean("symmetric", True)
    kind = {("int", 4): "int4", ("int", 8): "int8", ("float", 8): "fp8"}.get((number, bits))
    packed = layout == "pack-quantized"
    if fp4 := {"mxfp4-pack-quantized": MXFP4_SCHEME, "nvfp4-pack-quantized": COMPRESSED_NVFP4}.get(layout):
        if (number, bits, symmetric, size or fp4.group) != ("float", 4, True, fp4.group):
            raise _Unreadable(f"{layout} that is not symmetric 4-bit floats in groups of {fp4.group}")
        return fp4
    if not packed and layout not in ("int-quantized", "float-quantized", "naive-quantized"):
        raise _Unreadable(f"compressed-tensors' {brief(layout)} format")
    if kind is None or (kind == "fp8" and (packed or not symmetric)):
        raise _Unreadable(
            f"compressed-tensors' {'' if symmetric else 'asymmetric '}{bits}-bit {number} in {layout}"
        )
    match strategy:
        case "tensor" | "channel":
            group, block_rows = 0, int(strategy == "channel")
        case "group":
            group, block_rows = _group(weights, "group_size", "compressed-tensors"), 1
        case "block":
            group, block_rows = _block(weights, "block_structure", "compressed-tensors")
        case _:
            raise _Unreadable(f"compressed-tensors' {brief(strategy)} scales")
    reordered = str(weights.values.get("actorder")).lower() in ("group", "dynamic", "true")
    return Scheme("packed" if packed else "plain", kind, group, block_rows, not symmetric, reordered)


_METHODS: dict[str, Callable[[Config], Quantisation]] = {
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "intel/auto-round": _auto_round,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "gguf": _gguf,
}
