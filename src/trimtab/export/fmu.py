"""A policy as an FMU: its C, the FMI functions in fmu.c, and the description of its variables."""

import io
import uuid
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.version import __version__
from trimtab.export.c_program import wrapped
from trimtab.export.c_source import c_files, c_name, c_types
from trimtab.export.description import conditions, describe, outputs
from trimtab.export.fmu_binaries import binaries
from trimtab.policy.loaded import Policy
from trimtab.policy.ranges import Input
from trimtab.spaces.actions import Choices
from trimtab.spaces.stated import name_and_unit

CAPABILITIES = "canHandleVariableCommunicationStepSize canGetAndSetFMUstate canSerializeFMUstate"
SIGNALS = {
    "tracking": ("Boolean", "true while another controller is in charge"),
    "reset": ("Boolean", "true at a sample that begins a new episode"),
    "outside": ("Integer", "0, or the number from 1 of the first reading unlike those of training"),
    "rejected": ("Integer", "0, or the number from 1 of the first impossible reading"),
    "refused": ("Boolean", "true while an input is not valid, and the other outputs are held"),
}
"""The type and the meaning of each variable that every policy has."""

PRELUDE = """\
/* Written by trimtab {version}. modelDescription.xml names the variables. */
#include "{name}.h"

/* The standard's names for a source FMU. Define FMI2_OVERRIDE_FUNCTION_PREFIX for a library. */
#if !defined(FMI2_FUNCTION_PREFIX) && !defined(FMI2_OVERRIDE_FUNCTION_PREFIX)
#define FMI2_FUNCTION_PREFIX {name}_
#endif

#define GUID "{guid}"
#define PERIOD {NAME}_PERIOD
#define PERIOD_TEXT "{period:.9g}"
#define ACTIONS {NAME}_ACTION_SIZE
#define READING {reading}
#define POLICY(word) {name}_##word
#define GIVEN observation{baseline}

/* The first value reference of each group of variables. The observation's is 0. */
enum {{
{places}
}};

{tables}

"""


class Variable(NamedTuple):
    label: str
    """The name, and any unit in brackets."""
    kind: str
    text: str
    start: float = 0
    ends: tuple[float, ...] = ()


def fmu_file(policy: Policy, path: Path) -> tuple[dict[Path, bytes], str]:
    """Return the content of the FMU, and a message that says which binaries it has."""
    if not policy.about.get("period"):
        raise UsageError(
            "An FMU acts once in each sampling period, and this policy does not know its own. "
            "Pass --period SECONDS, the time from one action to the next in training."
        )
    name = c_name(path)
    own = c_files(policy, *(Path(name + ending) for ending in (".c", ".h", "_check.c")))
    sources, groups = {file.name: content for file, content in own.items()}, _variables(policy)
    guid = f"{{{uuid.uuid5(uuid.NAMESPACE_OID, repr((sources, groups)))}}}"
    sources[f"{name}_fmu.c"] = _wrapper(policy, name, guid, groups)
    compiled = [f"{name}.c", f"{name}_fmu.c"]
    built, note = binaries(name, sources, compiled)
    files = {"modelDescription.xml": _model_description(policy, name, guid, groups, compiled)}
    files |= {f"sources/{file}": content for file, content in sources.items()} | built
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for file, content in files.items():
            entry = zipfile.ZipInfo(file)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return {path: packed.getvalue()}, f"It acts every {policy.about['period']:g} s. {note}"


def _variables(policy: Policy) -> dict[str, list[Variable]]:
    """Return the variables in the order of their value references, grouped as in fmu.c."""
    bounds, actions = policy.interface.bounds, []
    for index, (label, text, low, high, is_whole) in enumerate(outputs(policy)):
        start = np.clip(0, low, high)
        if isinstance(bounds, Choices) and bounds.first is None:
            start = bounds.table[0, index]
        kind = _kind(is_whole, low, high)
        actions.append(Variable(label or f"action[{index}]", kind, text, start, (low, high)))

    def theirs(prefix: str, text: str) -> list[Variable]:
        return [x._replace(label=f"{prefix}_{x.label}", text=text, ends=()) for x in actions]

    own = {name: [Variable(name, *facts)] for name, facts in SIGNALS.items()}
    return {
        "observation": list(map(_reading, policy.ranges.inputs)),
        "baseline": theirs("baseline", "your own controller's action") * policy.is_residual,
        "applied": theirs("applied", "the action that reaches the plant, while tracking"),
        **{name: own.pop(name) for name in ("tracking", "reset")},
        "action": actions,
        **own,
    }


def _reading(given: Input) -> Variable:
    """Return an input. Its trained range is not its bounds, since importers enforce those."""
    field, label, text = given.field, given.name, describe(given)
    if field.mask:
        return Variable(label, "Boolean", text, 1)
    if field.choices:
        first = field.starts[given.element]
        ends = first, first + field.choices[given.element] - 1
        return Variable(label, _kind(True, *ends), text, (given.trained or ends)[0], ends)
    return Variable(label, "Real", text, sum(given.trained) / 2 if given.trained else given.origin)


def _kind(is_whole: bool, low: float, high: float) -> str:
    return "Integer" if is_whole and max(-low, high) < 2**31 else "Real"


def _wrapper(policy: Policy, name: str, guid: str, groups: dict[str, list[Variable]]) -> bytes:
    variables = [each for group in groups.values() for each in group]
    firsts = np.cumsum([0, *map(len, groups.values())])
    places = [f"{k.upper()} = {n}" for k, n in zip([*groups, "variables"], firsts, strict=True)]
    tables = {
        "char kinds": [f"'{each.kind[0]}'" for each in variables],
        "double starts": [str(float(each.start)) for each in variables],
        "double low": [str(float(each.ends[0])) for each in groups["action"]],
        "double high": [str(float(each.ends[1])) for each in groups["action"]],
    }
    texts = {kind: wrapped(", ".join(items), "    ") for kind, items in tables.items()}
    prelude = PRELUDE.format(
        version=__version__, name=name, NAME=name.upper(), guid=guid, period=policy.about["period"],
        reading=c_types(policy)[1], baseline=", baseline" * policy.is_residual,
        places=wrapped(", ".join(places[1:]), "    "),
        tables="\n".join(f"static const {k}[] = {{\n{text}\n}};" for k, text in texts.items()),
    )  # fmt: skip
    return prelude.encode() + Path(__file__).with_suffix(".c").read_bytes()


def _model_description(
    policy: Policy, name: str, guid: str, groups: dict[str, list[Variable]], compiled: list[str]
) -> bytes:
    about, variables = policy.about, [each for group in groups.values() for each in group]
    text = [f"A policy of {about['algorithm']}, step {about['step']}.", *conditions(policy)]
    text += [f"It lacks the wrapper {each} of its training." for each in about.get("wrappers", ())]
    root = _add(
        None, "fmiModelDescription", fmiVersion="2.0", modelName=name, guid=guid,
        description=" ".join(text), generationTool=f"trimtab {__version__}",
        variableNamingConvention="flat",
    )  # fmt: skip
    able = dict.fromkeys(CAPABILITIES.split(), "true")
    listed = _add(_add(root, "CoSimulation", modelIdentifier=name, **able), "SourceFiles")
    for file in compiled:
        _add(listed, "File", name=file)
    names, units = zip(*(name_and_unit(_printable(x.label)) for x in variables), strict=True)
    units = tuple(unit * (x.kind == "Real") for unit, x in zip(units, variables, strict=True))
    if any(units):
        defined = _add(root, "UnitDefinitions")
        for unit in filter(None, dict.fromkeys(units)):
            _add(defined, "Unit", name=unit)
    _add(
        root,
        "DefaultExperiment",
        startTime=0,
        stopTime=100 * about["period"],
        stepSize=about["period"],
    )
    listed, first = _add(root, "ModelVariables"), variables.index(groups["action"][0])
    for index, (own, unit, x) in enumerate(zip(_distinct(names), units, variables, strict=True)):
        is_input, shown = index < first, float if x.kind == "Real" else int
        scalar = _add(
            listed, "ScalarVariable", name=own, valueReference=index, description=x.text,
            causality="input" if is_input else "output",
            variability="continuous" if is_input and x.kind == "Real" else "discrete",
        )  # fmt: skip
        start = str(bool(x.start)).lower() if x.kind == "Boolean" else shown(x.start)
        ends = dict(zip(("min", "max"), map(shown, x.ends), strict=False))
        _add(scalar, x.kind, unit=unit, start=start if is_input else "", **ends)
    structure = _add(root, "ModelStructure")
    for tag in "Outputs", "InitialUnknowns":  # Stating no dependencies means all inputs.
        unknowns = _add(structure, tag)
        for index in range(first, len(variables)):
            _add(unknowns, "Unknown", index=index + 1)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "UTF-8", xml_declaration=True)


def _add(parent: Any, tag: str, **attributes: object) -> ElementTree.Element:
    """Return a new element, without the attributes that are empty."""
    texts = {name: _printable(str(value)) for name, value in attributes.items() if value != ""}
    element = ElementTree.Element(tag, texts)
    if parent is not None:
        parent.append(element)
    return element


def _printable(text: str) -> str:
    """Replace control characters, which XML or the FMI standard forbid."""
    return "".join(each if each.isprintable() else " " for each in text)


def _distinct(names: Iterable[str]) -> list[str]:
    """Add underscores to a name that an earlier variable has."""
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "_"
        taken[name] = None
    return list(taken)
