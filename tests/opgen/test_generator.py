import ast
import importlib
import itertools
import json
import random
import sys
from pathlib import Path

import pytest
import torch
from torchgen.model import FunctionSchema

import endospore as es
from endospore.cli import main
from endospore.opgen import SpecError, generate
from endospore.opgen.functions import read_spec
from endospore.opgen.schema import schema
from tests.checkpoint.helpers import python

SPECS = Path(__file__).parents[2] / "examples" / "softops" / "specs"
OPERATOR = """\
f:
  args:
    input: {dtype: tensor}
    k: {dtype: int, default: 1}
  returns:
    output: {dtype: tensor}
"""
API = """\
g:
  - op_yaml: f_op.yaml
    py_method: torch.roll
    CPU: pyboost
    interface: tensor, function
"""
_numbers = itertools.count()


def write(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / f"{name}.yaml").write_text(text, "utf-8")
    return folder


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Generate without C++, under a namespace that this process has not used, and import."""

    def make(fallbacks="", **files):
        name = f"made{next(_numbers)}"
        (tmp_path / f"{name}_fallbacks.py").write_text(fallbacks)
        specs = write(tmp_path / f"{name}_specs", **files)
        generate(specs, tmp_path / name, namespace=name, fallbacks=f"{name}_fallbacks", python_only=True)
        ast.parse((tmp_path / name / "__init__.pyi").read_text())
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(name)

    return make


def test_schemas_are_ones_that_torchgen_accepts():
    schemas = {o.name: schema(o) for function in read_spec(SPECS) for o in function.overloads}
    assert schemas["softcap"] == 'softcap(Tensor input, float limit=30.0, *, str curve="tanh") -> Tensor'
    for name in ("softcap", "softcap.softcap_each", "extremes"):
        assert str(FunctionSchema.parse(schemas[name])) == schemas[name]


def test_only_changed_files_are_written_and_stale_ones_go(tmp_path, capsys):
    out, command = tmp_path / "out", ["opgen", str(SPECS), f"--out={tmp_path}/out", "--namespace=n"]
    assert main([*command, "--check"]) == 1 and not out.exists()
    assert main([*command, "--chunk-size=1"]) == 0
    (out / "bindings_7.cpp").write_text("// mine")
    (out / "kernels.h").write_bytes((out / "kernels.h").read_bytes().replace(b"\n", b"\r\n"))
    stamps = {path.name: path.stat().st_ino for path in out.iterdir()}
    assert main([*command, "--chunk-size=1", "--check"]) == 0
    capsys.readouterr()
    assert main([*command, "--check", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["written"], report["removed"]) == (
        ["bindings_0.cpp"],
        ["bindings_1.cpp", "bindings_2.cpp"],
    )
    assert main(command) == 0
    kept = {path.name for path in out.iterdir() if path.stat().st_ino == stamps[path.name]}
    assert kept == stamps.keys() - {"bindings_0.cpp", "bindings_1.cpp", "bindings_2.cpp"}

    (out / "__init__.py").write_text("# mine")
    assert main(command) == 2 and (out / "__init__.py").read_text() == "# mine"


def test_output_is_deterministic_and_needs_neither_torch_nor_the_fallbacks(tmp_path):
    shuffled = write(tmp_path / "specs", zz_api=(SPECS / "api.yaml").read_text())
    for path in SPECS.glob("*_op.yaml"):
        (shuffled / path.name).write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    script = """
        import sys
        from endospore.cli import main
        main(["opgen", sys.argv[1], "--out", sys.argv[2], "--namespace=n", "--fallbacks=this"])
        assert not {"torch", "this"} & set(sys.modules)
    """
    assert python(script, shuffled, tmp_path / "out").returncode == 0
    assert generate(SPECS, tmp_path / "out", namespace="n", fallbacks="this", check=True).up_to_date


@pytest.mark.parametrize(
    ("old", "new", "place", "message"),
    [
        ("dtype: int", "dtype: itn", "f_op.yaml:4", "Did you mean 'int'"),
        ("default: 1", "defualt: 1", "f_op.yaml:4", "Did you mean 'default'"),
        ("default: 1", "default: 1.5", "f_op.yaml:4", "does not suit"),
        ("default: 1", "default: \"__import__('os').getpid()\"", "f_op.yaml:4", "not a plain value"),
        ("default: 1", "default: !!python/object/apply:os.getpid []", "f_op.yaml:4", "does not suit"),
        ("default: 1", "default: 99999999999999999999", "f_op.yaml:4", "does not suit"),
        ("default: 1", "default: " + "[" * 50, "f_op.yaml:4", "nested"),
        ("default: 1", "type_cast: str", "f_op.yaml:4", "cannot be cast"),
        ("default: 1", "arg_handler: to_piar", "f_op.yaml:4", "Did you mean 'to_pair'"),
        ("default: 1", "arg_handler: 'os.path; x'", "f_op.yaml:4", "unknown handler"),
        ("    k:", "    'k*/ x':", "f_op.yaml:4", "cannot be a name"),
        ("    k:", "    lambda:", "f_op.yaml:4", "cannot be a name"),
        ("    k:", "    _runtime:", "f_op.yaml:4", "cannot be a name"),
        ("    k:", "    input:", "f_op.yaml:4", "given twice"),
        ("    k:", "\tk:", "f_op.yaml:4", "not valid YAML"),
        ("    k:", "    \0k:", "f_op.yaml:4", "not plain text"),
        ("output: {dtype: tensor}", "output: {dtype: tensor, inplace: k}", "f_op.yaml:6", "tensor arguments"),
        ("  returns:\n    output: {dtype: tensor}\n", "", "f_op.yaml:1", "needs the key 'returns'"),
        ("  returns:", "  dispatch: {enable: False}\n  returns:", "api.yaml:2", "does not enable dispatch"),
        ("  returns:", "    j: {dtype: int}\n  returns:", "api.yaml:2", "needs a default"),
        ("    input:", "    other:", "api.yaml:5", "exactly one positional tensor"),
        ("    k: {dtype: int, default: 1}", "    x: {dtype: tensor}", "api.yaml:5", "has 2"),
        ("g:", "'g():\n  pass':", "api.yaml:2", "not valid YAML"),
        ("g:", "g\u0430:", "api.yaml:1", "cannot be a name"),
        ("f_op.yaml", "g_op.yaml", "api.yaml:2", "no operator is defined"),
        ("torch.roll", "'os.system(\"id\")'", "api.yaml:3", "neither a function's name"),
        ("    py_method: torch.roll\n", "", "api.yaml:2", "needs the key 'py_method'"),
        ("CPU: pyboost", "CPU: fast", "api.yaml:4", "'native'"),
        ("CPU: pyboost", "TPU: pyboost", "api.yaml:4", "unknown key"),
        ("CPU: pyboost", "kwonlyargs: input", "api.yaml:4", "last ones"),
        ("CPU: pyboost", "varargs: k", "api.yaml:4", "one sequence"),
        ("function\n", "function\n  - {op_yaml: f_op.yaml, py_method: f}\n", "api.yaml:6", "never chosen"),
        ("function\n", "function\nh: {alias: gone}\n", "api.yaml:6", "no function 'gone'"),
        ("function\n", "function\nh: {alias: i}\ni: {alias: h}\n", "api.yaml:6", "only to each other"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_specification_is_reported_with_its_place(old, new, place, message, tmp_path):
    specs = write(tmp_path / "specs", f_op=OPERATOR.replace(old, new), api=API.replace(old, new))
    with pytest.raises(SpecError, match=message) as raised:
        generate(specs, tmp_path / "out", namespace="n")
    assert str(raised.value).startswith(f"{specs}/{place}: ") and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "options",
    [{"namespace": "aten"}, {"namespace": "a, m) {"}, {"fallbacks": "a;b"}, {"chunk_size": 0}],
    ids=str,
)
def test_bad_options_are_refused(options, tmp_path):
    with pytest.raises(es.UsageError):
        generate(SPECS, tmp_path, **{"namespace": "n"} | options)


def test_damaged_specifications_give_a_spec_error_or_valid_python(tmp_path):
    dice, texts = random.Random(0), {path.stem: path.read_text() for path in sorted(SPECS.iterdir())}
    pieces = [*"[]{}:,-'\"&*!|#\n", "None", "tensor", "input", "[]", "{}", "1e999", ""]
    for _ in range(150):
        name = dice.choice(list(texts))
        at = dice.randrange(len(texts[name]))
        damaged = texts[name][:at] + dice.choice(pieces) + texts[name][at + dice.choice([0, 1, 6]) :]
        try:
            functions = read_spec(write(tmp_path, **texts | {name: damaged}))
        except SpecError as error:
            assert error.line <= texts[Path(error.path).stem].count("\n") + 2
        else:
            ast.parse(sys.modules["endospore.opgen.python"].module(functions, "n", None, None))


def test_any_text_stays_text(package):
    dice = random.Random(1)
    texts = ["x" + "".join(dice.choices("\"'\\\n{}()#*/?\u2028\xe9 a", k=8)) for _ in range(20)]
    arguments = {f"a{at}": {"dtype": "str", "default": text} for at, text in enumerate(texts)}
    operator = {"f": {"args": {"x": {"dtype": "tensor"}, **arguments}, "returns": {}}}
    api = {"f": {"op_yaml": "f_op.yaml", "py_method": "f", "description": "".join(texts) + "."}}
    ops = package(
        "seen = []\ndef f(x, *texts): seen.extend(texts)", f_op=json.dumps(operator), api=json.dumps(api)
    )
    ops.f(torch.ones(1))
    assert sys.modules[f"{ops.__name__}_fallbacks"].seen == texts and "".join(texts) in ops.f.__doc__


def test_mindspores_own_keys_and_builtin_names(package):
    ops = package(
        "import torch\n"
        "def pick(condition, input, len, *, type): return torch.where(condition, input, len).to(type)\n"
        "def first(input, rows): return input[: rows[0]]\n"
        "def float(x, y): return x.add_(y)\n",
        pick_op="""
            pick:
                args:
                    condition: {dtype: tensor}
                    input: {dtype: tensor}
                    len: {dtype: tensor, type_cast: number}
                    type: {dtype: int, default: mstype.int32, arg_handler: dtype_to_type_id, prim_init: True}
                args_signature: {dtype_group: "(input, len)"}
                returns: {output: {dtype: tensor}}
                class: {name: Pick}
        """,
        first_op="""
            first:
                args:
                    input: {dtype: tensor}
                    rows:
                        dtype: tuple[int]
                        default: [2]
                        type_cast: int, tensor, list[int]
                returns: {output: {dtype: tensor}}
                view: True
        """,
        more_op="""
            grow:
                args: {x: {dtype: tensor}, y: {dtype: float, arg_handler: tests.opgen.test_generator.halved}}
                args_signature: {rw_write: x}
                returns: {x: {dtype: tensor, inplace: x}}
                function: {name: float}
            hidden: {args: {}, returns: {}, function: {disable: True}}
            unwritten: {args: {x: {dtype: tensor}}, returns: {}}
        """,
        api="""
            isinstance:
              - op_yaml: first_op.yaml
                py_method: first
                disable_scalar_tensor: rows
                interface: tensor, function
              - {op_yaml: pick_op.yaml, py_method: pick, kwonlyargs: [type], GPU: pyboost, interface: tensor}
            sum: {alias: isinstance}
        """,
        isinstance_doc="isinstance: {description: Either of two things.}",
    )
    x = torch.arange(4.0)
    assert ops.__all__ == ["float", "install_methods", "isinstance", "sum", "unwritten"]
    assert ops.sum(x)._base is x and len(ops.isinstance(x, 3)) == 3 and "Either" in ops.sum.__doc__
    with pytest.raises(TypeError, match="rows must be"):
        ops.sum(x, torch.tensor(1))
    method = ops._METHODS["isinstance"]  # The receiver is first in one overload, and second in the other.
    assert len(method(x, 1)) == 1 and method(x, x > 1, 9).tolist() == [9, 9, 2, 3]
    assert method(x, x > 1, len=x, type=torch.int8).dtype is torch.int8
    assert ops.float(x, "4") is x and x[0] == 2
    with pytest.raises(ImportError, match="needs the function unwritten"):
        ops.unwritten(x)
    with pytest.raises(AttributeError, match="already has sum"):
        ops.install_methods()
    assert not hasattr(x, "isinstance")


def test_what_mindspores_own_files_hold(package, tmp_path):
    def operator(name, by, more=""):
        arguments = f"args: {{input: {{dtype: Tensor}}, {by}}}"
        return f"{name}: {{{arguments}, returns: {{y: {{dtype: tensor}}}}, {more}}}"

    files = {
        "warp_op": operator(
            "warp",
            "by: {dtype: int, disable_tensor_to_scalar: True}",
            "view: True, dispatch: {enable: True, InternalOpAscend: AutoGen, meta: None}, gen_opapi: {}",
        ),
        "warp_method": operator("warp", "by: {dtype: Bool, default: FALSE}, on: {dtype: bool, default: Yes}"),
        "same_method": operator("same", "by: {dtype: int}"),
        "late_op": operator(
            "late", "a: {dtype: int, default: 1}, b: {dtype: int}", "dispatch: {enable: True, CPU: None}"
        ),
        "cut_op": "cut: {args: {}, returns: {y: {dtype: 'tuple[tensor]', type_cast: 'list[tensor]'}}}",
        "shadowed_op": operator("twist", "by: {dtype: str}"),
        "warp_doc": "warp: {description: An operator that is only an overload.}",
        "api": """
            twist:
              - {op_yaml: warp_op.yaml, py_method: rows, Ascend: pyboost, interface: "tensor, function"}
              - {op_yaml: warp_method.yaml, py_method: flags, interface: tensor}
              - {op_yaml: same_method.yaml, py_method: flags, interface: tensor}
            __lshift__: {alias: twist}
            __rshift__: {op_yaml: warp_op.yaml, py_method: rows, interface: tensor}
        """,
    }
    fallbacks = "def rows(x, by): return x[by:]\ndef flags(x, by, on): return x + by + 2 * on\n"
    ops, x = package(fallbacks + "def late(x, a, *, b): return x * a + b", **files), torch.zeros(3)
    assert ops.__all__ == ["cut", "install_methods", "late", "twist"] and ops.late(x, b=2)[0] == 2
    left, right = ops._METHODS["__lshift__"], ops._METHODS["__rshift__"]
    assert (len(left(x, 1)), len(right(x, 2)), left(x)[0], left(x, True)[0]) == (2, 1, 2, 3)
    assert not any(o.native for f in read_spec(write(tmp_path / "specs", **files)) for o in f.overloads)


def test_every_bad_file_is_reported_in_one_pass_and_nothing_that_only_depends_on_one(tmp_path):
    files = {"f_op": OPERATOR.replace("int", "itn"), "api": API + "h: {alias: g}", "cut_op": "a: [\n"}
    files |= {"fine_op": OPERATOR.replace("f:", "fine:"), "more": "m: {op_yaml: fine_op.yaml}\nn: {oops: 1}"}
    with pytest.raises(SpecError) as raised:
        read_spec(write(tmp_path, **files))
    places = [(Path(fault.path).stem, fault.line) for fault in raised.value.faults]
    assert places == [("cut_op", 2), ("f_op", 4), ("more", 1), ("more", 2)]
    assert str(raised.value).splitlines() == list(map(str, raised.value.faults))


def halved(function, argument, value):
    assert (function, argument) == ("float", "y")
    return int(value) / 2
