"""The check of Ray at import, and that it covers every private name that the library uses."""

import ast
import re
import subprocess
import sys
from importlib import import_module

import pytest

from tensorwire.channels.platform import ray_versions
from tensorwire.channels.platform.ray_versions import check_ray, check_ray_version, missing_names

from .environments import ROOT, allowed

TABLES = ray_versions.REQUIRED, ray_versions.OF_RAYS_GRAPHS, ray_versions.OPTIONAL
LISTED = {
    f"{owner}.{name}"
    for table in TABLES
    for owner, names in table.items()
    for name in re.split("[ |]", names)
}
#: With each module and object on the way to them.
KNOWN = {path.rsplit(".", count)[0] for path in LISTED for count in range(path.count(".") + 1)}
KNOWN_NAMES = {path.rpartition(".")[2] for path in KNOWN}
WORKER = "ray._private.worker.global_worker"
PRIVATE = re.compile(r"ray\.(.*\.)?(_(?!_)|__ray|core\.generated|internal_kv)")
#: Those of tensorwire's own nodes and graphs, which dag/compat also handles.
OURS = {
    *("_after", "_children", "_input", "_label", "_line", "_note_body", "_order", "_region"),
    *("_replicas", "_resolve", "_returns", "_tensorwire_adopted", "_tensorwire_last_export"),
    *("_tensorwire_order", "_graph", "_graphs", "_is_compiled", "_held_actors", "_actor_ids"),
    *("_origin", "_s"),
}
#: Methods of what private names hold or return: built-in types, and Ray's public ids.
ORDINARY = re.compile(r"\.(encode|get|index|is_nil)\b")


def path_of(node, aliases):
    """The dotted path of an expression that starts from Ray, or else None."""
    match node:
        case ast.Name(id=name):
            return aliases.get(name)
        case ast.Attribute(value=owner, attr="worker") if not path_of(owner, aliases):
            return WORKER  # a runtime context's
        case ast.Attribute(value=owner, attr=name) | ast.Call(
            ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(name), *_]
        ):
            path = path_of(owner, aliases)
            is_worker = (path, name) == ("ray.get_runtime_context()", "worker")
            return WORKER if is_worker else path and f"{path}.{name}"
        case ast.Call(ast.Name("import_module" | "imported" | "ray_module"), [ast.Constant(name)]):
            return name
        case ast.Call(func=function):
            return (path := path_of(function, aliases)) and f"{path}()"
    return None


def aliases_in(nodes):
    aliases = {"ray": "ray", "worker": WORKER}
    for node in nodes:
        match node:
            case ast.Import(names):
                aliases |= {one.asname or one.name: one.name for one in names}
            case ast.ImportFrom(module, names, 0):
                aliases |= {one.asname or one.name: f"{module}.{one.name}" for one in names}
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                if (path := path_of(value, aliases)) and name not in aliases:
                    aliases[name] = path
    return aliases


def is_known(path):
    path = ORDINARY.split(path)[0]
    if {path, path.removesuffix("()")} & KNOWN:
        return True
    function, _, rest = path.partition("().")
    if function.endswith(".FromString"):  # a record's fields are listed under its class
        return function.replace("FromString", rest.split(".")[0]) in KNOWN
    return function in KNOWN and f"{function}()" not in KNOWN  # its result is a public type


def unlisted(source, may_use_ray=True):
    """The paths that it can follow from `ray`, and the bare private names of any other object."""
    module, paths = ast.parse(source), set()
    nodes = list(ast.walk(module))
    for statement in module.body if may_use_ray else ():
        for scope in statement.body if isinstance(statement, ast.ClassDef) else [statement]:
            aliases = aliases_in([*module.body, *ast.walk(scope)])
            paths |= {*aliases.values(), *(path_of(node, aliases) for node in ast.walk(scope))}
    texts = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    paths |= {text for text in texts if re.fullmatch(r"[\w.]+", text)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    names = {one.attr for one in attributes if getattr(one.value, "id", None) != "self"} | texts
    private = r"_[a-zA-Z]\w*|__ray_\w+" if may_use_ray else r"__ray_\w+"
    found = {path for path in paths if path and PRIVATE.match(path) and not is_known(path)}
    return found | {name for name in names if re.fullmatch(private, name)} - KNOWN_NAMES - OURS


def test_every_private_name_that_the_library_uses_is_checked():
    found = {}
    for layer in ("channels", "dag", "arrays"):
        for file in (ROOT / layer).rglob("*.py"):
            source, may_use_ray = file.read_text(), file.parent.name in ("platform", "compat")
            if file.name != "ray_versions.py" and (
                may_use_ray or re.search(r"_ray_|ray\._", source)
            ):
                found |= dict.fromkeys(unlisted(source, may_use_ray), file.name)
    assert not found, "list each in channels/platform/ray_versions.py, or in OURS if it is ours"


@pytest.mark.parametrize(
    "source",
    [
        "ray._private.worker.novel",
        "ray._private.state.mode",
        "import ray._private.novel",
        "from ray._private import novel",
        "from ray._private import client_mode_hook as hook; hook.novel()",
        "core = ray._private.worker.global_worker.core_worker; core.novel()",
        "getattr(ray._private.worker, 'novel', None)",
        "import_module('ray._private.worker').novel",
        "wrap('ray._private.novel')",
        "ray.get_runtime_context().worker.novel",
        "context.worker.novel",
        "def install(worker): worker.novel = 1",
        "from ray.core.generated import gcs_pb2; gcs_pb2.ActorTableData.FromString(b).novel",
        "actor._novel",
        "actor.__ray_novel__.remote()",
        "vars(node).get('_novel')",
    ],
)
def test_a_name_that_is_not_listed_is_found(source):
    assert unlisted(source)


def test_this_ray_has_every_name_even_those_that_we_can_do_without():
    import_module("tensorwire.dag")
    assert missing_names() == []
    for owner, names in ray_versions.OPTIONAL.items():
        assert all(ray_versions._has(ray_versions._find(owner), n) for n in names.split()), owner


def test_one_error_lists_all_that_is_missing(monkeypatch):
    ray = import_module("ray")
    import_module("tensorwire.dag")

    class Handle:
        def __init__(self):
            self._actor_id = self._renamed = None

    class Node:
        __module__ = "ray.dag.function_node"

    with monkeypatch.context() as patch, pytest.raises(ImportError) as raised:
        patch.delattr("ray._private.worker._connect_or_shutdown_lock")
        patch.delattr("ray._raylet.InnerGcsClient")
        patch.setattr("ray.actor.ActorHandle", Handle)
        patch.setattr("ray.dag.function_node.FunctionNode", Node)
        check_ray()
    assert str(raised.value) == (
        f"Ray {ray.__version__} lacks private names that tensorwire uses: "
        f"ray._private.worker._connect_or_shutdown_lock, {WORKER}.gcs_client, "
        "ray.actor.ActorHandle._ray_actor_creation_function_descriptor, "
        "ray.dag.function_node.FunctionNode._body; "
        "install a release of Ray from 2.50 to 2.61, or a newer tensorwire"
    )


@pytest.mark.parametrize(
    ("package", "name"),
    [
        ("channels", "ray._private.client_mode_hook._set_client_hook_status"),
        pytest.param("dag", "ray._private.state.actors", marks=pytest.mark.long),
        pytest.param("arrays", "ray.remote_function.pickle_dumps", marks=pytest.mark.long),
    ],
)
def test_the_import_raises_that_error_and_no_other(package, name):
    program = f"import ray; del {name}; import tensorwire.{package}"
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert re.fullmatch(rf"ImportError: Ray .* uses: {name}; install .*", errors.splitlines()[-1])
    assert errors.count("Traceback") == 1


def test_a_ray_outside_the_supported_range_is_refused():
    for version in ("2.50.0", "2.61.0", "2.100.1rc0", "3.0.0.dev0"):
        check_ray_version(version)
    for version in ("2.49.2", "1.13.0", "3.0.0"):
        with pytest.raises(ImportError, match=f"Ray {version}; install .*'{allowed('ray')}'"):
            check_ray_version(version)
