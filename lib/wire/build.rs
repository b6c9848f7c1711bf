fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=proto");
    let sources: Vec<_> =
        std::fs::read_dir("proto")?.map(|entry| entry.map(|e| e.path())).collect::<Result<_, _>>()?;
    let mut config = prost_build::Config::new();
    for path in [".spin.local", ".spin.keys"] {
        config.type_attribute(path, "#[derive(serde::Serialize, serde::Deserialize)]");
    }
    config
        .btree_map(["."])
        .bytes([".spin.delta.Page", ".spin.local.Move.delta", ".spin.peer.Move.delta"])
        .compile_protos(&sources, &["proto"])
}
