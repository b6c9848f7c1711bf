fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=proto");
    let sources: Vec<_> =
        std::fs::read_dir("proto")?.map(|entry| entry.map(|e| e.path())).collect::<Result<_, _>>()?;
    prost_build::Config::new()
        .btree_map(["."])
        .bytes([".spin.delta.Page", ".spin.local.Move.delta", ".spin.peer.Move.delta"])
        .type_attribute(".spin.delta.Descriptor", "#[derive(serde::Serialize, serde::Deserialize)]")
        .type_attribute(".spin.delta.Forwarding", "#[derive(serde::Serialize, serde::Deserialize)]")
        .compile_protos(&sources, &["proto"])
}
