fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=proto");
    let sources: Vec<_> =
        std::fs::read_dir("proto")?.map(|entry| entry.map(|e| e.path())).collect::<Result<_, _>>()?;
    prost_build::Config::new().btree_map(["."]).compile_protos(&sources, &["proto"])
}
