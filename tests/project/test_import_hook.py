"""The hook that acts on a module once a program has imported it."""

import sys
from importlib import import_module, invalidate_caches

import pytest

from tensorwire.cli.import_hook import after_import


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    (tmp_path / "hooked_outer.py").write_text("import hooked_inner\nlast = 'outer'")
    (tmp_path / "hooked_inner.py").write_text("last = 'inner'")
    invalidate_caches()
    yield tmp_path
    for name in ("hooked_outer", "hooked_inner"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("first", ["inner", "outer"])
def test_the_hook_runs_once_when_the_first_import_is_complete(folder, first):
    seen = []
    after_import(["hooked_inner", "hooked_outer"], lambda module: seen.append(module.last))
    assert not seen
    import_module(f"hooked_{first}")
    import_module("hooked_outer")
    assert seen == [first]


def test_a_module_that_is_imported_already_is_hooked_at_once(folder):
    module, seen = import_module("hooked_inner"), []
    after_import(["hooked_inner"], seen.append)
    assert seen == [module]


def test_an_import_that_fails_is_hooked_when_it_is_tried_again(folder):
    seen = []
    after_import(["hooked_outer"], seen.append)
    sys.modules["hooked_inner"] = None
    with pytest.raises(ImportError):
        import_module("hooked_outer")
    del sys.modules["hooked_inner"]
    assert not seen
    module = import_module("hooked_outer")
    assert seen == [module]
