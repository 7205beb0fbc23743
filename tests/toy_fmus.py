"""An oven as an FMU of FMI 2 or 3, compiled from C."""

import re
import subprocess
import zipfile

import fmpy
import fmpy.fmi2
import fmpy.fmi3

BEGINS, STOPS, TOLERANCE = 3600.0, 3610.0, 1e-7

# The oven ends the simulation above `trip`. Its reset only warns, and its state is in globals.
_OVEN = """
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
enum { POWER, FAN, T, CLOCK, TOLERANCE, TRIP, WALLS, ZONES, SEEN = ZONES + 2 };
static double v[SEEN + 2] = {[FAN] = 1, [T] = 20, [TRIP] = 1e9, [WALLS] = 1}, stop;
static int begin(bool has_tolerance, double tolerance, double from, bool has_stop, double to) {
  v[TOLERANCE] = has_tolerance * tolerance, v[CLOCK] = from, stop = has_stop ? to : 0;
  return 0;
}
static int step(double time, double size) {
  if (time + size > stop) return 3;
  v[T] += size * (v[POWER] + v[ZONES] + 2 * v[ZONES + 1] - v[FAN] * (v[T] - 20) / 10) / v[WALLS];
  v[SEEN] = v[ZONES], v[SEEN + 1] = v[ZONES + 1], v[CLOCK] = time + size;
  return 0;
}
#define EACH for (size_t n = 0; n < COUNT; n++)
#define ACCESS(get, set, type) \\
  int get(void *c, unsigned *at, size_t refs, type *x SIZE) { EACH x[n] = v[PLACE]; return 0; } \\
  int set(void *c, unsigned *at, size_t refs, type *x SIZE) { EACH v[PLACE] = x[n]; return 0; }
"""
_FMI2 = """
#define SIZE
#define COUNT refs
#define PLACE at[n]
ACCESS(fmi2GetReal, fmi2SetReal, double) ACCESS(fmi2GetInteger, fmi2SetInteger, int)
void *fmi2Instantiate() { return v; }
int fmi2Reset() { return 1; }
int fmi2SetupExperiment(void *c, int a, double b, double from, int d, double to) {
  return begin(a, b, from, d, to);
}
int fmi2DoStep(void *c, double time, double size) {
  int status = step(time, size);
  return v[T] > v[TRIP] || v[POWER] < 0 ? 2 : status;
}
int fmi2GetBooleanStatus(void *c, int kind, int *x) { *x = v[T] > v[TRIP]; return 0; }
int fmi2GetRealStatus(void *c, int kind, double *x) { *x = v[CLOCK]; return 0; }
"""
_FMI3 = """
#define SIZE , size_t size
#define COUNT size
#define PLACE (size == refs ? at[n] : at[0] + n)
ACCESS(fmi3GetFloat64, fmi3SetFloat64, double) ACCESS(fmi3GetInt64, fmi3SetInt64, int64_t)
void *fmi3InstantiateCoSimulation() { return v; }
int fmi3Reset() { return 1; }
int fmi3EnterInitializationMode(void *c, bool a, double b, double from, bool d, double to) {
  return begin(a, b, from, d, to);
}
int fmi3DoStep(void *c, double time, double size, bool keep, bool *event, bool *ends) {
  int status = step(time, size);
  *ends = v[T] > v[TRIP];
  return status;
}
"""
_PARAMETER = 'causality="parameter" variability="fixed"'
_VARIABLES = [
    ("power", "real", 'causality="input"', 'start="0" min="0" max="8" unit="kW"'),
    ("fan", "enum", 'causality="input" variability="discrete"', 'start="1" declaredType="Fan"'),
    ("T", "real", 'causality="output" initial="exact"', 'start="20" unit="degC"'),
    ("clock", "real", 'causality="output"', ""),
    ("tolerance", "real", 'causality="output"', ""),
    ("trip", "real", _PARAMETER, 'start="1e9"'),
    ("walls", "whole", _PARAMETER, 'start="1"'),
]
_ARRAYS = """
<Float64 name="zones" valueReference="7" causality="input" start="0 0" min="0" max="1">
<Dimension start="2"/></Float64>
<Float64 name="seen" valueReference="9" causality="output"><Dimension start="2"/></Float64>
"""
_SPEEDS = '<Item name="low" value="1"/><Item name="mid" value="2"/><Item name="top" value="5"/>'


def description(version):
    if version == 2:
        kinds = {"real": "Real", "whole": "Integer", "enum": "Enumeration"}
        form = '<ScalarVariable name="{}" valueReference="{}" {}><{kind} {}/></ScalarVariable>'
        fan = f'<SimpleType name="Fan"><Enumeration>{_SPEEDS}</Enumeration></SimpleType>'
    else:
        kinds = {"real": "Float64", "whole": "Int64", "enum": "Enumeration"}
        form = '<{kind} name="{}" valueReference="{}" {} {}/>'
        fan = f'<EnumerationType name="Fan">{_SPEEDS}</EnumerationType>'
    rows = (
        form.format(name, number, role, values, kind=kinds[kind])
        for number, (name, kind, role, values) in enumerate(_VARIABLES)
    )
    return f"""
    <fmiModelDescription fmiVersion="{version}.0" modelName="oven" guid="1" instantiationToken="1">
    <CoSimulation modelIdentifier="oven"/><TypeDefinitions>{fan}</TypeDefinitions>
    <DefaultExperiment startTime="{BEGINS}" stopTime="{STOPS}" stepSize="0.5"
    tolerance="{TOLERANCE}"/><ModelVariables>{"".join(rows)}{_ARRAYS * (version == 3)}
    </ModelVariables><ModelStructure/></fmiModelDescription>"""


def compiled(version, folder):
    """The binary's bytes. A function that the oven does not need returns OK."""
    code = _OVEN + (_FMI2 if version == 2 else _FMI3)
    offered = dir(fmpy.fmi2.FMU2Slave if version == 2 else fmpy.fmi3.FMU3Slave)
    missing = {name for name in offered if name.startswith(f"fmi{version}")}
    missing -= set(re.findall(r"\w+", code))
    code += "".join(f"int {name}() {{ return 0; }}\n" for name in missing)
    binary = folder / f"oven{version}.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", binary], input=code.encode(), check=True
    )
    return binary.read_bytes()


def packed(path, version, binary, platform=None):
    platform = platform or (fmpy.platform if version == 2 else fmpy.platform_tuple)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("modelDescription.xml", description(version).strip())
        archive.writestr(f"binaries/{platform}/oven{fmpy.sharedLibraryExtension}", binary)
    return str(path)
