"""The crates' layers, as ARCHITECTURE.md draws them.

A module depends on the one that defines an item that it names, outside its unit tests. Declaring a
child and re-exporting its items are not uses. A child that adds methods to a type of its parent
counts as part of that parent. A circle is any path of such dependencies from a module to itself.
"""

import graphlib
import re
from pathlib import Path

import pytest

from tests.helpers import ROOT

CRATES = sorted(path.name for path in (ROOT / "crates").iterdir())
USE = re.compile(r"\b(pub(?:\(\w+\))? )?use ((?:\w+::|\{)[\w\s:,{}*]+);")


def read_modules(folder):
    """Each module's code, without comments and unit tests, by its path."""
    modules = {}
    for file in folder.rglob("*.rs"):
        path = file.relative_to(folder).with_suffix("").parts
        code = re.split(r"#\[cfg\(test\)\]\s*(?:#.*\s*)*mod \w+ \{", file.read_text())[0]
        modules[path[:-1] if path[-1] in ("lib", "mod") else path] = re.sub(r"//.*", "", code)
    return modules


def flatten(tree):
    """`a::{b, c::{d, e}}` becomes `a::b`, `a::c::d` and `a::c::e`, each as a list."""

    def distribute(group):
        return ",".join(group[1] + item.strip() for item in group[2].split(",") if item.strip())

    for _ in range(tree.count("{")):
        tree = re.sub(r"([\w:]*)\{([^{}]*)\}", distribute, tree)
    return [path.split(" as ")[0].strip().split("::") for path in tree.split(",")]


def definer(modules, module, path):
    """The module that defines what `module` calls `path`. None if that is in another crate."""
    if path[0] not in ("crate", "self", "super") and (*module, path[0]) not in modules:
        return None
    for name in path:
        if name in ("crate", "self", "super"):
            module = {"crate": (), "self": module, "super": module[:-1]}[name]
        elif (*module, name) in modules:
            module = (*module, name)
        else:
            imported = (path for _, tree in USE.findall(modules[module]) for path in flatten(tree))
            source = next((path for path in imported if path[-1] == name), None)
            return definer(modules, module, source) if source else module
    return module


def circle(folder):
    modules = read_modules(folder)

    def owner(module):
        extended = re.findall(r"^impl(?:<.*?>)? (\w+)(?:<.*>)? \{", modules[module], re.M)
        parents = re.findall(r"\b(?:struct|enum) (\w+)", modules.get(module[:-1], ""))
        return module[:-1] if set(extended) & set(parents) else module

    graph = {}
    for module, code in modules.items():
        body = USE.sub("", code)
        words = set(re.findall(r"\w+", body))
        paths = [path.split("::") for path in re.findall(r"\w+(?:::\w+)+", body)]
        for is_public, tree in USE.findall(code):
            paths += [path for path in flatten(tree) if not is_public or path[-1] in words]
        found = {definer(modules, module, path) for path in paths} - {None}
        graph.setdefault(owner(module), set()).update({*map(owner, found)} - {owner(module)})
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return ["::".join(module) or "crate" for module in reversed(error.args[1])]


@pytest.mark.parametrize("crate", CRATES)
def test_no_modules_import_each_other_in_a_circle(crate):
    assert circle(ROOT / "crates" / crate / "src") is None


def test_a_circle_is_found_through_a_re_export(tmp_path):
    Path(tmp_path, "lib.rs").write_text("mod a; mod b; pub use a::A;")
    Path(tmp_path, "a.rs").write_text("pub struct A(crate::b::B);")
    Path(tmp_path, "b.rs").write_text("pub struct B;")
    assert circle(tmp_path) is None
    Path(tmp_path, "b.rs").write_text("use {std::rc::Rc, crate::{A}}; pub struct B(Rc<A>);")
    assert set(circle(tmp_path)) == {"a", "b"}


def test_the_runtime_depends_on_neither_the_launcher_nor_the_host_monitor():
    def needs(crate):
        manifest = (ROOT / "crates" / crate / "Cargo.toml").read_text()
        direct = set(re.findall(r"^vramp-(\w+)", manifest, re.M))
        return direct.union(*map(needs, direct))

    assert {"pool", "pager"} <= needs("runtime")
    assert not {"launch", "hostmon"} & needs("runtime")
