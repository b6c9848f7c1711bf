"""The structure lint, on small crates that are written for it."""

import subprocess
import sys

import pytest

from scripts import structure

CIRCLE = "lib/one: modules import each other: a -> b -> a;"


@pytest.fixture
def lint(tmp_path):
    """Writes a crate's sources, and gives the lint's complaints."""

    def run(sources, crate="lib/one"):
        (tmp_path / "Cargo.toml").write_text(f'[workspace]\nmembers = ["{crate}"]\n')
        for name, text in sources.items():
            path = tmp_path / crate / "src" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        done = subprocess.run([sys.executable, structure.__file__], cwd=tmp_path, capture_output=True)
        assert done.returncode == bool(done.stderr)
        return done.stderr.decode()

    return run


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("b.rs", "use crate::a::A;"),
        ("b.rs", "use crate::{c::{C, D}, a};"),
        ("b.rs", 'fn f() { g(\'"\', "//"); crate::a::f() }'),
        ("b/mod.rs", "use super::a::A;"),
        ("b/inner.rs", "use super::super::a::A;"),
        ("b.rs", "mod inner { use super::super::a::A; }"),
    ],
)
def test_a_circle_fails(lint, name, text):
    assert lint({"a.rs": "use crate::b::B;", name: text}).startswith(CIRCLE)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("b.rs", '/// See [`crate::a`].\nconst B: &str = r#"" crate::a"#;'),
        ("b.rs", "use crate::{c::{a, D}};"),
        ("b.rs", "#[cfg(test)] mod tests { use crate::a::A; }"),
        ("b/tests.rs", "use crate::a::A;"),
        ("b/inner.rs", "use super::a::A;"),
    ],
)
def test_what_only_looks_like_a_circle_passes(lint, name, text):
    assert lint({"a.rs": "use crate::b::B;", name: text}) == ""


def test_a_scattered_type_fails(lint):
    sources = {f"m{n}.rs": "impl<T: Into<u8>> crate::Wide<T> {}" for n in range(structure.MOST_FILES)}
    assert lint(sources | {"more.rs": "impl Clone for Wide<u8> {} fn f(_: impl Wide) {}"}) == ""
    assert lint({"more.rs": "impl Wide<u8> {}"}).startswith("lib/one: Wide has methods in 9 files")
