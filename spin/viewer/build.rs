//! Takes in the page's bundle. Without one the program still builds, and says what it lacks when run.

use std::path::Path;

fn main() -> std::io::Result<()> {
    let out = std::env::var_os("OUT_DIR").expect("cargo sets it");
    for name in ["main.js", "main.css"] {
        let bundled = Path::new("../../build/viewer").join(name);
        println!("cargo::rerun-if-changed={}", bundled.display());
        std::fs::write(Path::new(&out).join(name), std::fs::read(bundled).unwrap_or_default())?;
    }
    Ok(())
}
